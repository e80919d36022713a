"""Backward operators that the CPU has no kernel for. Autograd derives each from its forward."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from pytest_memprofile._simulation.ascend.operators import fusion_attention

Gradients = list[Tensor | None]


def matmul_backward(grad: Tensor, self: Tensor, other: Tensor, mask: Sequence[bool]) -> Gradients:
    return _gradients(torch.matmul, (self, other), grad, mask)


def linear_backward(
    self: Tensor, grad_output: Tensor, weight: Tensor, output_mask: Sequence[bool]
) -> Gradients:
    inputs = self, weight, weight.new_zeros(len(weight))
    return _gradients(torch.nn.functional.linear, inputs, grad_output, output_mask)


def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    scale_value: float = 1.0,
    **options: Any,
) -> Gradients:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return fusion_attention.npu_fusion_attention(
            q, k, v, head_num, input_layout, scale=scale_value, **options
        )

    return _gradients(attend, (query, key, value), dy, [True] * 3)


npu_fusion_attention_grad_v3 = npu_fusion_attention_grad


def _gradients(
    forward: Callable[..., Tensor], inputs: Sequence[Tensor], dy: Tensor, wanted: Sequence[bool]
) -> Gradients:
    def differentiate() -> Sequence[Tensor]:
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(forward(*leaves), leaves, dy.clone())

    with ThreadPoolExecutor(1) as thread:  # autograd is off in this one, under an operator
        gradients = thread.submit(differentiate).result()
    return [each if keep else None for each, keep in zip(gradients, wanted, strict=True)]
