"""The V2 runner's Triton kernels, which run in Triton's interpreter."""

import functools
from typing import Any

import torch

from pytest_memprofile._meters.native import library as native
from pytest_memprofile._virtual.dry_run import is_shapes_only
from pytest_memprofile._virtual.dry_run.mode import is_large


@functools.cache
def install() -> None:
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        # A kernel allocates nothing, so one that works on activations can be left out. Those that
        # keep the runner's books read only integers.
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        if is_shapes_only() and any(t.is_floating_point() and is_large(t) for t in tensors):
            return None
        with native.scope(on_host=True):
            return interpret(kernel, *args, **kwargs)

    InterpretedFunction.run = run
