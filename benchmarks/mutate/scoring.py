"""Decides what a shared run proves of each mutant, and which mutants share the next."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from benchmarks.mutate.drawing import Mutant
from benchmarks.mutate.running import Calls, Run
from pytest_memprofile._checks.limits import DEFAULTS
from pytest_memprofile._data.report import Verdict

Outcome = Literal["named", "unnamed", "survived", "did not fire", "broke the engine"]

_MOST_IN_A_RUN = 64
_OF_SEVERAL_FIGURES = ("peak", "host")  # their changes add up to more than one figure's rise


@dataclass(frozen=True)
class Trial:
    lines: dict[int, list[str]]  # by mutant, each `path:line` on which it allocates
    run: Run


@dataclass
class Result:
    mutant: Mutant
    outcome: Outcome | None = None  # None until it is settled
    caught_by: Verdict | None = None
    calls: Sequence[Calls] = ()
    lines: Sequence[str] = ()
    trial: int = 0  # the last that it was in
    cell: tuple[object, ...] = ()  # it shares a run only with others of its cell


def failures(run: Run) -> list[Verdict]:
    return [v for v in run.record.verdicts if v.status == "fail"] if run.record else []


def next_group(results: Iterable[Result]) -> list[Mutant]:
    """Unsettled mutants of one engine, none of which can hide another. The least tried go first."""
    waiting = [each for each in results if each.outcome is None]
    waiting.sort(key=lambda each: (each.trial, each.mutant.kind != "temporary"))
    group: list[Mutant] = []
    for each in waiting:
        if each.cell == waiting[0].cell and all(_can_share(each.mutant, m) for m in group):
            group.append(each.mutant)
    return group[:_MOST_IN_A_RUN]


def _can_share(one: Mutant, other: Mutant) -> bool:
    if one.engine != other.engine:
        return False
    if one.stage and other.stage:
        return one.stage != other.stage
    # What is kept on the device moves the peak that a temporary is to pass.
    return not ((one.stage or other.stage) and one.uses_device and other.uses_device)


def settle(
    results: Mapping[int, Result], trial: Trial, number: int, alarms: Collection[str] = ()
) -> None:
    """`alarms` are checks that fail without a mutant, and so prove nothing unless they name one."""
    group, run = [results[each] for each in trial.lines], trial.run
    for result in group:
        result.trial, result.lines = number, trial.lines[result.mutant.number]
        result.calls = [each for each in run.calls if each.number == result.mutant.number]
    if not run.engine_ran:
        if len(group) > 1:
            _split(group, number)
        else:
            group[0].outcome = "broke the engine"
        return
    for result in group:
        result.outcome = None if result.calls else "did not fire"
    fired, failed = [result for result in group if result.calls], failures(run)
    for result in fired:
        naming = (v for v in failed if _names(v, result.lines))
        if verdict := next((v for v in naming if len(fired) == 1 or _is_enough(result, v)), None):
            result.outcome, result.caught_by = "named", verdict
    rest = [result for result in fired if result.outcome is None]
    failed = [verdict for verdict in failed if verdict.check not in alarms]
    for verdict in failed:
        for result in fired if len(fired) == 1 else _accounted_for(rest, verdict, trial):
            result.caught_by = result.caught_by or verdict
    if len(rest) < len(fired):
        return  # a verdict shows one figure, so the others may be named once these have gone
    for result in rest:
        if result.caught_by or not failed:
            result.outcome = "unnamed" if result.caught_by else "survived"
    if all(result.outcome is None for result in rest):
        _split(rest, number)


def _split(group: Sequence[Result], number: int) -> None:
    """By where they allocate, if that parts them, and otherwise in halves."""
    keys = [(each.mutant.stage, each.mutant.uses_device) for each in group]
    for position, (result, key) in enumerate(zip(group, keys, strict=True)):
        result.cell = number, key if len(set(keys)) > 1 else 2 * position // len(group)


def _names(verdict: Verdict, lines: Iterable[str]) -> bool:
    return _mentions("\n".join([verdict.message, *(str(c.line) for c in verdict.changes)]), lines)


def _mentions(text: str, lines: Iterable[str]) -> bool:
    return any(re.search(rf"\b{re.escape(line)}\b", text) for line in lines)


def _slack(verdict: Verdict) -> float:
    """The most that the figure could have risen, and passed."""
    if verdict.check in _OF_SEVERAL_FIGURES:
        return DEFAULTS[verdict.check][0].of(0)
    if verdict.measured_bytes is None or verdict.allowed_bytes is None:
        return float("inf")
    excess = abs(verdict.measured_bytes - verdict.allowed_bytes)
    rise = sum(change.change_bytes for change in verdict.changes)
    return rise - excess if rise >= excess else verdict.allowed_bytes


def _is_enough(result: Result, verdict: Verdict) -> bool:
    """Whether the verdict would fail with this mutant alone, and does not merely list it."""
    on_device = any(each.on_device for each in result.calls)
    size = result.mutant.device_bytes if on_device else result.mutant.host_bytes
    if verdict.changes and result.mutant.kind == "every":
        size = sum(c.change_bytes for c in verdict.changes if _mentions(str(c.line), result.lines))
    return size > _slack(verdict)


def _accounted_for(rest: Sequence[Result], verdict: Verdict, trial: Trial) -> list[Result]:
    """Unnamed mutants whose bytes are the figure's unexplained rise, with none to spare."""
    lines = [line for each in trial.lines.values() for line in each]
    rise = sum(c.change_bytes for c in verdict.changes if not _mentions(str(c.line), lines))
    # The figure may be of the device or of the host, and of one process or of all.
    kept: dict[object, Counter[int]] = {}
    for calls in (calls for result in rest for calls in result.calls if calls.kept_bytes):
        for pid in (calls.pid, None):
            kept.setdefault((calls.on_device, pid), Counter())[calls.number] += calls.kept_bytes
    for sizes in kept.values():
        if abs(sizes.total() - rise) < min(sizes.values()) / 2:
            return [result for result in rest if sizes[result.mutant.number] > _slack(verdict)]
    return []
