"""torch_npu's norm, activation, sampling and format operators, under their own signatures."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from pytest_memprofile._meters.native import library as native
from pytest_memprofile._virtual.ascend.fused import fill, in_place, like


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    scale = _one_float_a_row(input, gamma)
    return fill(
        (like(input), scale),
        lambda: _normalise(input, gamma, epsilon),
        inputs=(input, gamma),
        saved=(input, gamma, scale),
    )


def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, ...]:
    def compute() -> tuple[Tensor, ...]:
        total = x1 + x2
        return *_normalise(total, gamma, epsilon), total

    return fill((like(x1), _one_float_a_row(x1, gamma), like(x1)), compute, inputs=(x1, x2, gamma))


def npu_gemma_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    return fill(
        (like(input), _one_float_a_row(input, gamma)),
        lambda: _normalise(input, 1 + gamma.float(), epsilon),
        inputs=(input, gamma),
    )


def _one_float_a_row(input: Tensor, gamma: Tensor) -> Tensor:
    return input.new_empty(*input.shape[: -gamma.dim()], *[1] * gamma.dim(), dtype=torch.float32)


def _normalise(input: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide = input.float()
    scale = (wide.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return wide * scale * gamma, scale


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    gate, up = input.chunk(2, dim)
    return fill([like(gate)], lambda: [silu(gate.float()) * up], inputs=[input], saved=[input])[0]


def npu_fast_gelu(input: Tensor) -> Tensor:
    def compute() -> list[Tensor]:
        return [input * torch.sigmoid(1.702 * input.float())]

    return fill([like(input)], compute, inputs=[input], saved=[input])[0]


def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    def compute() -> list[Tensor]:
        rising, order = logits.float().sort(stable=True)
        if k is not None:
            kth = rising.gather(-1, rising.shape[-1] - k.long()[:, None])
            rising.masked_fill_(rising < kth, -torch.inf)
        if p is not None:
            unlikely = rising.softmax(-1).cumsum(-1) <= 1 - p[:, None]
            unlikely[:, -1] = False
            rising.masked_fill_(unlikely, -torch.inf)
        return [rising.scatter(-1, order, rising)]

    return fill([like(logits)], compute)[0]


def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, C: Tensor) -> None:
    in_place(lambda: C.add_(x.float().T @ weight.float()))


def npu_format_cast(input: Tensor, acl_format: int) -> Tensor:
    """A format changes only how the device stores a tensor. Its padding is not counted."""
    return fill([like(input)], lambda: [input], inputs=[input])[0]


def empty_with_format(size: Sequence[int], *, acl_format: int = 2, **options: Any) -> Tensor:
    with native.scope(untouched=True):  # the 310P's KV cache is made this way
        return torch.empty(size, **options)
