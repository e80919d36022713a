"""Runs plain torch as if it were one kernel: only its results reach the device."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_memprofile._meters.native import library as native

Kernel = Callable[..., Any]


class _Recorded(torch.autograd.Function):
    """Keeps the graph connected. vLLM's kernels have no derivative, so they save nothing."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *inputs: torch.Tensor) -> Any:
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise NotImplementedError("vLLM's fused kernels have no derivative")


def recorded_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not torch.is_grad_enabled():
        return []
    values = (*args, *kwargs.values())
    return [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]


def fuse(plain: Kernel, overwritten: Kernel | None = None) -> Kernel:
    """`overwritten` picks, from the same arguments, the tensors that the results go into."""

    @functools.wraps(plain)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the graph must stay whole
            return plain(*args, **kwargs)
        recorded = recorded_inputs(args, kwargs)
        targets = overwritten(*args, **kwargs) if overwritten and not recorded else None

        def run() -> Any:
            with native.scope(on_host=True):
                results = plain(*args, **kwargs)
            if isinstance(results, torch.Tensor):
                return _to_device(results, None)
            return tuple(map(_to_device, results, targets or [None] * len(results)))

        return _Recorded.apply(run, *recorded) if recorded else run()

    return kernel


def _to_device(result: torch.Tensor | None, target: torch.Tensor | None) -> torch.Tensor | None:
    if result is None:
        return None
    if target is None or (target.shape, target.dtype) != (result.shape, result.dtype):
        return result.clone(memory_format=torch.contiguous_format)
    return target.copy_(result)
