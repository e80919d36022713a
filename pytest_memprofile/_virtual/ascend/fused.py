"""Makes plain torch cost the device what a fused operator does: its outputs, and no more."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.native import library as native
from pytest_memprofile._virtual.activation import active_spec

Tensors = Sequence[torch.Tensor]


def no_stand_in(what: str) -> MemprofileError:
    return MemprofileError(f"the virtual NPU has no stand-in for {what}; run this test on an NPU")


def like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape)


def in_place(compute: Callable[[], object]) -> None:
    """Do an operator's arithmetic with its temporaries on the host. A dry run does none."""
    if not active_spec().dry_run:
        with torch.no_grad(), native.scope(on_host=True):
            compute()


def fill(
    outputs: Tensors, compute: Callable[[], Tensors], *, inputs: Tensors = (), saved: Tensors = ()
) -> tuple[torch.Tensor, ...]:
    """Fill `outputs`. While autograd records, they hold on to `saved` and to the inputs' graphs.

    `saved` is what the operator's backward node keeps in torch_npu (csrc/aten/Functions.h).
    """

    def copy_results() -> None:
        for output, result in zip(outputs, compute(), strict=True):
            output.copy_(result.reshape(output.shape))

    in_place(copy_results)
    if active_spec().dry_run:
        for output in outputs:
            if output.nbytes < native.DRY_RUN_MAP_FROM:  # larger ones are fresh pages
                output.zero_()
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return tuple(NpuOperator.apply(tuple(outputs), tuple(saved), *inputs))
    return tuple(outputs)


class NpuOperator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensors, saved: Tensors, *inputs: torch.Tensor) -> Tensors:
        ctx.save_for_backward(*saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise no_stand_in("the backward pass of torch_npu's operators")
