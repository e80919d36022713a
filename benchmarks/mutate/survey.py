"""Finds the functions that each engine runs, with a counting line in every function."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.mutate import source
from benchmarks.mutate.drawing import Survey
from benchmarks.mutate.running import PACKAGES, Calls, gate, installed, released
from benchmarks.mutate.source import Function
from pytest_memprofile._collector import collector_paused

# vLLM runs this in a process that imports a model's class and ends, before any engine starts.
_OF_A_HELPER = "_ModelInfo.from_model_cls"


@dataclass(frozen=True)
class Ran:
    functions: dict[int, Function]
    calls: tuple[Calls, ...]
    kernels: int  # in the files of those functions; they cannot count their calls


def survey(engine: str, folder: Path) -> Ran:
    functions, files, kernels = _instrumented()
    log = folder / f"{engine}.log"
    run = gate(engine, log, folder / "baselines", files, records=True, slots=len(functions))
    if not run.engine_ran:
        raise SystemExit(f"the {engine} engine did not run; see {log}")
    ran = {each.number: functions[each.number] for each in run.calls}
    return Ran(ran, run.calls, sum(kernels[file] for file in {f.file for f in ran.values()}))


@functools.cache
@collector_paused()  # it would take longer than the parsing
def _instrumented() -> tuple[list[Function], dict[str, str], dict[str, int]]:
    functions: list[Function] = []
    files, kernels = {}, {}
    for path in sorted(file for name in PACKAGES for file in (installed() / name).rglob("*.py")):
        file, numbers = path.relative_to(installed()).as_posix(), {}
        text, kernels[file] = released(file), 0
        for name, node, _ in source.definitions(source.parse(text)):
            if source.is_kernel(node):
                kernels[file] += 1
            else:
                numbers[node.lineno] = len(functions)
                functions.append(Function(file, node.lineno, name))
        if numbers:
            files[file] = source.mutated(file, text, numbers)
    return functions, files, kernels


def pool(engines: Mapping[str, Ran]) -> tuple[Survey, int]:
    """What mutants are drawn from, and how many more functions ran only in vLLM's helper."""
    found: dict[Function, dict[str, list[Calls]]] = {}
    for engine, ran in engines.items():
        for calls in _outside_helpers(ran):
            found.setdefault(ran.functions[calls.number], {}).setdefault(engine, []).append(calls)
    every = {function for ran in engines.values() for function in ran.functions.values()}
    return found, len(every) - len(found)


def _outside_helpers(ran: Ran) -> Iterable[Calls]:
    helpers = {each.pid for each in ran.calls if ran.functions[each.number].name == _OF_A_HELPER}
    return (each for each in ran.calls if each.pid not in helpers)
