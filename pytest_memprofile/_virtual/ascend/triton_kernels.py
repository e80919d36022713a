"""Triton kernels that vllm-ascend launches even when it has no Triton."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_memprofile._meters.native import library as native
from pytest_memprofile._virtual.ascend.fused import no_stand_in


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
