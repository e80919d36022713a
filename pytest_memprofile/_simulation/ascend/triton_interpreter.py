"""Runs a Triton kernel in Triton's interpreter, directly on device memory.

A kernel allocates nothing, so a dry run leaves out any that works on activations. Those that track
an engine's requests read only integers and small tensors.
"""

import functools
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from triton.runtime import interpreter

from pytest_memprofile._simulation.ascend import stream, triton_on_numpy
from pytest_memprofile._simulation.ascend.extents import is_large, tensors_in
from pytest_memprofile._simulation.ascend.triton_extensions import interpreted
from pytest_memprofile._simulation.ascend.values import DRY_RUN
from pytest_memprofile._simulation.refusals import refuse

_one_at_a_time = threading.RLock()  # the interpreter keeps the program's id in a global


def launch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _is_left_out(kernel, tensors_in((*args, *kwargs.values()))):
        return
    bound = kernel.signature.bind(*args, **{n: kwargs[n] for n in kernel.arg_names if n in kwargs})
    bound.apply_defaults()
    sizes = [*map(int, grid(bound.arguments) if callable(grid) else grid), 1, 1][:3]
    # It counts in 64 bits, so it is not for a run whose values are meant to be the device's.
    if DRY_RUN:
        plain = {name: triton_on_numpy.argument(value) for name, value in bound.arguments.items()}
        with _one_at_a_time, np.errstate(all="ignore"):
            if triton_on_numpy.run(kernel.fn, sizes, plain):
                return
    program = interpreted(kernel.fn)
    # Tensors become addresses here, so a captured launch keeps none of them alive.
    arguments = {
        formal.name: value if formal.is_constexpr else _as_scalar(value)
        for formal, value in zip(kernel.params, bound.arguments.values(), strict=True)
    }
    stream.enqueue(functools.partial(_interpret, program, sizes, arguments))


def _is_left_out(kernel: Any, tensors: Iterator[Any]) -> bool:
    if stream.work_waits():
        return DRY_RUN
    if not stream.results_are_read():
        return True
    has_activations = any(t.dtype.is_floating_point and is_large(t) for t in tensors)
    return DRY_RUN and bool(
        has_activations or triton_on_numpy.MOVES_CACHE.search(kernel.fn.__name__)
    )


def _as_scalar(value: Any) -> Any:
    if isinstance(value, (bool, float)):  # which the interpreter would leave without methods
        return interpreter.interpreter_semantic.to_tensor(value)
    return interpreter._implicit_cvt(value)


def _interpret(program: Any, sizes: list[int], arguments: dict[str, Any]) -> None:
    builder = interpreter.interpreter_builder
    try:
        with _one_at_a_time, np.errstate(all="ignore"):
            builder.set_grid_dim(*sizes)
            for index in itertools.product(*map(range, sizes)):
                builder.set_grid_idx(*index)
                program(**arguments)
    except Exception as error:
        raise refuse(
            f"the virtual NPU cannot interpret the Triton kernel {program.__name__} ({error!r}); "
            "run this on an NPU"
        ) from error
