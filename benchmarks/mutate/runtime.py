"""What a mutant's lines call. It is copied beside the mutated packages, as `_mutants`.

It knows nothing of the gate. Each process counts into mapped files, which outlast a SIGKILL.
"""

import ctypes
import functools
import json
import mmap
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_PLAN = json.loads(Path(__file__).with_suffix(".json").read_bytes())
_MUTANTS = {mutant["number"]: mutant for mutant in _PLAN["mutants"]}  # none in a survey
_OF_START_UP = ("init", "load", "profile_run", "kv_cache", "warm_up")
_imports_under_way = sys.modules["_frozen_importlib"]._module_locks

is_traced = torch.compiler.is_dynamo_compiling
real_tensors = torch._C._DisableTorchDispatch  # a compiler's passes run among fake ones

_kept: list[torch.Tensor] = []
_fired_in: dict[int, int] = {}  # by mutant, the last step in which it fired
_counters: dict[tuple[Any, ...], memoryview] = {}
_phase, _is_in_phase, _step = "set-up", False, 0
_base = 0  # allocated as this phase of start-up began, or as the last of them ended


def phase(name: str) -> Callable[[Any], Any]:
    """Marks one of the worker's methods."""

    def mark(method: Any) -> Any:
        @functools.wraps(method)
        def marked(*args: Any, **kwargs: Any) -> Any:
            if _is_in_phase:
                return method(*args, **kwargs)
            _begin(name, True, rebases=name in _OF_START_UP)
            try:
                return method(*args, **kwargs)
            finally:
                is_serving = name not in (*_OF_START_UP[:-1], "close")
                after = "between steps" if is_serving else f"after {name}"
                _begin(after, False, rebases=name == _OF_START_UP[-1])

        return marked

    return mark


def _begin(name: str, is_in_phase: bool, *, rebases: bool) -> None:
    global _phase, _is_in_phase, _step, _base
    _phase, _is_in_phase, _step = name, is_in_phase, _step + 1
    if rebases:
        _base = _allocated()


def is_due(number: int) -> bool:
    if (mutant := _MUTANTS.get(number)) is None:
        _count(number, 0)
        return False
    if mutant["kind"] == "once":
        is_wanted = number not in _fired_in
    elif mutant["kind"] == "temporary":
        is_wanted = _phase == mutant["phase"] and _has_device() and _fired_in.get(number) != _step
    else:
        is_wanted = True
    if is_wanted:
        _fired_in[number] = _step
    return is_wanted


def wanted(number: int) -> dict[str, Any]:
    """The arguments of `torch.empty`."""
    mutant, on_device = _MUTANTS[number], _has_device()
    size = mutant["device_bytes" if on_device else "host_bytes"]
    if mutant["kind"] == "temporary":
        size += max(_base + _PLAN["rises"][_phase] - _allocated(), 0)
    return {"size": (size,), "dtype": torch.uint8, "device": "npu" if on_device else "cpu"}


def take(number: int, tensor: torch.Tensor) -> None:
    if tensor.is_cpu:
        ctypes.memset(tensor.data_ptr(), 1, tensor.numel())  # or its pages would cost nothing
    if _MUTANTS[number]["kind"] == "temporary":
        _count(number, 0)
    else:
        _kept.append(tensor)
        _count(number, tensor.numel())


def as_released(source: str) -> str:
    return "".join(line for line in source.splitlines(True) if "_mutants." not in line)


def _has_device() -> bool:
    npu = sys.modules.get("torch_npu.npu")
    return bool(getattr(npu, "_initialized", False))


def _allocated() -> int:
    return torch.npu.memory_stats()["requested_bytes.all.current"] if _has_device() else 0


def _count(number: int, kept_bytes: int) -> None:
    is_main = threading.get_ident() == threading.main_thread().ident
    now = "import" if _phase == "set-up" and _imports_under_way else _phase
    context = multiprocessing.current_process().name, os.getpid(), now, _has_device(), is_main
    if (counters := _counters.get(context)) is None:
        with Path(_PLAN["counts"], json.dumps(context)).open("a+b") as file:
            file.truncate(16 * _PLAN["slots"])
            counters = _counters[context] = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
    counters[2 * number] += 1
    counters[2 * number + 1] += kept_bytes


def _operator(number: int) -> None:
    if is_due(number):
        take(number, torch.empty(**wanted(number)))


# A compiler would drop an unused tensor from its graph, so traced code calls an operator. Like a
# native one, it has no source: only the graph knows which line called it.
_operator.__code__ = _operator.__code__.replace(co_filename="<operator>")
_library = torch.library.Library("mutants", "DEF")
_library.define("fire(int number) -> ()")
_library.impl("fire", _operator, "CompositeExplicitAutograd")
torch.library.register_fake("mutants::fire", lambda number: None, lib=_library)
in_graph = torch.fx.node.has_side_effect(torch.ops.mutants.fire.default)
torch.fx.node.has_side_effect(torch.ops.mutants.fire)
