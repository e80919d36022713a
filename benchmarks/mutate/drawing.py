"""Draws mutants from the functions that ran, and gives each its size."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from benchmarks.mutate.running import Calls
from benchmarks.mutate.source import Function
from pytest_memprofile._data.profile import SERVING, Profile
from pytest_memprofile._data.sizes import MiB

Kind = Literal["once", "every", "temporary"]
Survey = Mapping[Function, Mapping[str, Sequence[Calls]]]  # by function, then by engine

# A mutant's size is between this and twice this. docs/mutation.md gives the reasons.
DEVICE_BYTES, HOST_BYTES = 2 * MiB, 32 * MiB
# How many times its size a mutant may keep over all of its calls.
_DEVICE_TIMES, _HOST_TIMES = 32, 2
_GRAIN = 512  # the allocator's

_START_UP = ("init", "load", "profile_run", "kv_cache", "warm_up")
_STEPS = {"forward": ("prefill", "decode", "mixed", "encoder"), "sampler": ("sampler", "draft")}
_OUTSIDE_STEPS = ("between steps", "sleep", "close", "after close")


@dataclass(frozen=True)
class Mutant:
    number: int
    function: Function
    engine: str
    kind: Kind
    # What it keeps at a call, or by how much a temporary passes the peak.
    device_bytes: int
    host_bytes: int
    uses_device: bool
    phase: str | None = None  # of a temporary

    @property
    def stage(self) -> str | None:
        return self.phase and stage_of(self.phase)


def stage_of(phase: str) -> str:
    """Temporaries in different stages are in different figures, and cannot hide each other."""
    phase = phase.removeprefix("after ")
    return "load" if phase == "load" else "start-up" if phase in _START_UP else "serving"


def draw(
    survey: Survey, seed: int, count: int, temporaries: int, host_bytes: int = HOST_BYTES
) -> list[Mutant]:
    """`temporaries` is the most for each stage of each engine, since each takes a run."""
    chance, taken, mutants = random.Random(seed), Counter[tuple[str, str]](), []
    grains = DEVICE_BYTES // _GRAIN
    functions, extras = chance.sample(sorted(survey), count), chance.sample(range(grains), count)
    for number, (function, extra) in enumerate(zip(functions, extras, strict=True)):
        engine = chance.choice(sorted(survey[function]))
        calls, scale = survey[function][engine], 1 + extra / grains
        on_device, on_host = _in_grains(DEVICE_BYTES * scale), _in_grains(host_bytes * scale)
        phases = sorted({each.phase for each in calls if each.on_device} - {"import", "set-up"})
        phase = chance.choice(phases) if phases else None
        kind: Kind = chance.choice(("once", "every"))
        if phase and taken[engine, stage_of(phase)] < temporaries:
            taken[engine, stage_of(phase)] += 1
            kind = "temporary"
        elif kind == "every":
            on_device = _for_each(on_device, _DEVICE_TIMES, [c for c in calls if c.on_device])
            on_host = _for_each(on_host, _HOST_TIMES, [c for c in calls if not c.on_device])
        uses_device = any(each.on_device for each in calls)
        phase = phase if kind == "temporary" else None
        mutants.append(
            Mutant(number, function, engine, kind, on_device, on_host, uses_device, phase)
        )
    return mutants


def _for_each(size: int, times: int, calls: Sequence[Calls]) -> int:
    return _in_grains(size * min(times / max(sum(each.count for each in calls), 1), 1))


def _in_grains(size: float) -> int:
    return max(round(size / _GRAIN), 1) * _GRAIN


def rises_of(profile: Profile) -> dict[str, int]:
    """By the runtime's name for a phase, how far its peak is above the runtime's base."""
    start_up = [phase for phase in profile.phases if phase.name not in SERVING]
    nested = {"graph_estimate": "profile_run", "graph_capture": "warm_up"}
    nested["sampler_warm_up"] = "warm_up"
    rises = {}
    for name in _START_UP:
        own = [phase for phase in start_up if nested.get(phase.name, phase.name) == name]
        rise = max(phase.peak_bytes for phase in own) - min(phase.start_bytes for phase in own)
        rises[name] = rises[f"after {name}"] = rise
    idle = start_up[-1].end_bytes
    steps = [step for scenario in profile.workload.scenarios for step in scenario.steps]
    for name, kinds in _STEPS.items():
        rises[name] = max(step.peak_bytes for step in steps if step.kind in kinds) - idle
    return rises | dict.fromkeys(_OUTSIDE_STEPS, max(step.peak_bytes for step in steps) - idle)
