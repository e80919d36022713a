"""Runs a Triton kernel in Triton's interpreter, directly on device memory.

A kernel allocates nothing, so a dry run leaves out any that works on activations. Those that keep
an engine's books read only integers and small tensors.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from triton.runtime import interpreter

from pytest_memprofile._simulation.ascend import stream
from pytest_memprofile._simulation.ascend.host_view import is_large, tensors_in
from pytest_memprofile._simulation.ascend.triton_extensions import interpreted
from pytest_memprofile._simulation.ascend.values import DRY_RUN
from pytest_memprofile._simulation.refusals import refuse

_one_at_a_time = threading.RLock()  # the interpreter keeps the program's id in a global
_needs_activations = not DRY_RUN


@contextlib.contextmanager
def activations_left_out() -> Iterator[None]:
    """For passes whose results are thrown away. What a graph captures is still kept."""
    global _needs_activations
    before, _needs_activations = _needs_activations, False
    try:
        yield
    finally:
        _needs_activations = before


def launch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if stream.work_waits():
        if DRY_RUN:
            return
    elif not _needs_activations:
        tensors = tensors_in((*args, *kwargs.values()))
        if any(tensor.dtype.is_floating_point and is_large(tensor) for tensor in tensors):
            return
    bound = kernel.signature.bind(*args, **{n: kwargs[n] for n in kernel.arg_names if n in kwargs})
    bound.apply_defaults()
    sizes = [*map(int, grid(bound.arguments) if callable(grid) else grid), 1, 1][:3]
    # Tensors become addresses here, so a captured launch keeps none of them alive.
    arguments = {
        formal.name: value if formal.is_constexpr else interpreter._implicit_cvt(value)
        for formal, value in zip(kernel.params, bound.arguments.values(), strict=True)
    }
    stream.enqueue(functools.partial(_interpret, kernel, sizes, arguments))


def _interpret(kernel: Any, sizes: list[int], arguments: dict[str, Any]) -> None:
    builder = interpreter.interpreter_builder
    try:
        with _one_at_a_time, np.errstate(all="ignore"):
            program = interpreted(kernel.fn)
            builder.set_grid_dim(*sizes)
            for index in itertools.product(*map(range, sizes)):
                builder.set_grid_idx(*index)
                program(**arguments)
    except Exception as error:
        raise refuse(
            f"the virtual NPU cannot interpret the Triton kernel {kernel.fn.__name__} ({error!r}); "
            "run this on an NPU"
        ) from error
