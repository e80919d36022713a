"""Triton kernels that vllm-ascend launches even when it has no Triton."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import rms_norm

from pytest_memprofile._meters.native import library as native
from pytest_memprofile._virtual.ascend.fused import fill, like, no_stand_in
from pytest_memprofile._virtual.ascend.rotary import merge_axes, rotate_heads


def triton_split_qkv_rmsnorm_mrope(
    qkv: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    cos_sin: torch.Tensor,
    num_q_heads: int,
    num_kv_heads: int,
    head_size: int,
    eps: float,
    mrope_section: list[int],
    is_interleaved: bool,
    rope_dim: int | None = None,
    **others: object,
) -> tuple[torch.Tensor, ...]:
    """Qwen3-VL's attention input. vllm-ascend registers this operator only where it has Triton."""
    if others:
        raise no_stand_in(f"triton_split_qkv_rmsnorm_mrope with {', '.join(others)}")
    sizes = [heads * head_size for heads in (num_q_heads, num_kv_heads, num_kv_heads, 0)]
    query, key, value, no_gate = parts = qkv.split(sizes, -1)

    def compute() -> list[torch.Tensor]:
        angles = merge_axes(cos_sin, mrope_section, is_interleaved)
        normed = (
            rms_norm(x.unflatten(-1, (-1, head_size)).float(), [head_size], weight.float(), eps)
            for x, weight in ((query, q_weight), (key, k_weight))
        )
        return [*(rotate_heads(x, angles, head_size, "half") for x in normed), value, no_gate]

    return fill([like(part) for part in parts], compute, inputs=(qkv, q_weight, k_weight))


def _compute_slot_mapping_kernel(
    grid: tuple[int],
    num_tokens: int,
    max_num_tokens: int,
    query_start_loc: torch.Tensor,
    positions: torch.Tensor,
    block_table: torch.Tensor,
    block_table_stride: int,
    block_size: int,
    slot_mapping: torch.Tensor,
    **constants: int,
) -> None:
    if constants["TOTAL_CP_WORLD_SIZE"] != 1:
        raise no_stand_in("slot mapping under context parallelism")
    with native.scope(on_host=True):
        request = torch.repeat_interleave(query_start_loc[: grid[0]].diff().long())
        positions = positions[: len(request)]
        page = block_table[request, positions // block_size].long()
        slot_mapping[: len(request)] = page * block_size + positions % block_size
        slot_mapping[num_tokens:max_num_tokens] = constants["PAD_ID"]


_STAND_INS = {kernel.__name__: kernel for kernel in (_compute_slot_mapping_kernel,)}


class _Kernel:
    def __init__(self, source: Callable[..., None]) -> None:
        self.__name__ = source.__name__

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        if self.__name__ not in _STAND_INS:
            raise no_stand_in(f"the Triton kernel {self.__name__}")
        return functools.partial(_STAND_INS[self.__name__], grid)


def jit(source: Callable[..., None] | None = None, **options: object) -> Any:
    """Stands in for `triton.jit`, with or without arguments."""
    return _Kernel(source) if source else _Kernel
