"""`step_peak`, `worst_request` and `kv_leak`: an engine under the gate's own workload."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import wraps

from pytest_memprofile._checks.case import (
    JUDGED_EARLIER,
    NOT_YET_RECORDED,
    UNFINISHED,
    Case,
    Finding,
    Why,
    no_baseline,
    not_measured,
)
from pytest_memprofile._checks.changes import changes_between, changes_in
from pytest_memprofile._checks.limits import fault_of, step_allowance, tolerance
from pytest_memprofile._data.places import Change, Sizes
from pytest_memprofile._data.profile import Scenario, Step, Workload
from pytest_memprofile._data.sections import Sections
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._data.steps import (
    ASLEEP,
    BETWEEN_STEPS,
    KEPT,
    UNPROFILED,
    held_at,
    measured_steps,
    scenario_of,
    step_name,
)

_ALIKE = 32 * MiB  # of steps this close, the simplest request is shown
_LEFT_OUT = not_measured(Why.WORKLOAD_LEFT_OUT)


@dataclass(frozen=True)
class Steps:
    highest: int
    compared: int = 0


@dataclass(frozen=True)
class StepMoved:
    name: str
    size: int
    rises: dict[str, int]  # of every figure that moved, this one too


@dataclass(frozen=True)
class StepsLost:
    scenarios: list[str]  # that the baseline holds


@dataclass(frozen=True)
class WithinBudget:
    held: int
    budget: int


@dataclass(frozen=True)
class PastLimit:
    scenario: Scenario
    step: Step
    held: int
    limit: int
    is_budget: bool  # or else the limit is the device
    ran_out: bool
    causes: Sequence[Finding]


@dataclass(frozen=True)
class LessProfiled:
    scenario: Scenario
    step: Step
    activation: int
    stored_activation: int
    unprofiled: int
    stored_unprofiled: int
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class IdleBlocks:
    count: int
    size: int
    first_after: str


def _of_workload(check: Callable[[Case, Workload], Finding]) -> Callable[[Case], Finding]:
    @wraps(check)
    def checked(case: Case) -> Finding:
        workload = case.profile.workload
        if case.profile.raised:
            return UNFINISHED
        if workload is None:
            return not_measured(Why.NO_WORKLOAD)
        if workload.state == "due":
            return not_measured(Why.WORKLOAD_DUE)
        return check(case, workload) if case.profile.first_test else JUDGED_EARLIER

    return checked


@_of_workload
def step_peak(case: Case, workload: Workload) -> Finding:
    now, stored = case.figures.limits or {}, case.baseline and case.baseline.limits
    lost = _lost(stored, now) if stored else None
    if not now:
        return lost or _LEFT_OUT
    highest = max(sum(now[step_name(*each)].values()) for each in measured_steps(workload))
    if case.baseline is None:
        return no_baseline(Steps(highest), highest)
    if not stored:
        return NOT_YET_RECORDED
    before = {name: _stored_size(stored, name) for name in now if name != UNPROFILED}
    rises = {
        name: rise
        for name, size in before.items()
        if size is not None
        if abs(rise := sum(now[name].values()) - size)
        > step_allowance(name, size, case.profile, case.policy)
    }
    if max(rises.values(), default=0) > 0:
        # The first of equal rises is the simplest request.
        worst = max(rises, key=lambda name: rises[name] >> 20)
        return replace(_moved(case, workload, worst, rises), hidden=(lost,) if lost else ())
    if lost:
        return lost
    if rises:
        return _moved(case, workload, min(rises, key=rises.__getitem__), rises)
    return Finding("pass", Steps(highest, len(before)), highest)


def _stored_size(stored: Sections, name: str) -> int | None:
    """A change of scheduling may bring a new kind of step, which is held to its scenario's peak."""
    alike = [name] if name in stored else [n for n in stored if scenario_of(n) == scenario_of(name)]
    return max((sum(stored[each].values()) for each in alike), default=None)


def _moved(case: Case, workload: Workload, name: str, rises: dict[str, int]) -> Finding:
    assert case.baseline is not None
    stored, after, rise = case.baseline.limits or {}, (case.figures.limits or {})[name], rises[name]
    size = sum(after.values())
    allowed = size - rise + step_allowance(name, size - rise, case.profile, case.policy)
    # A place is new only if no step, and no phase of start-up, had it.
    known = replace(case.baseline, places={**(case.baseline.places or {}), **stored})
    before = stored.get(name, {})
    changes = changes_between(
        replace(case, baseline=known, figures=replace(case.figures, places={})),
        before,
        after,
        size - sum(before.values()),
        workload.places,
    )
    if name not in (KEPT, BETWEEN_STEPS, ASLEEP):
        changes = tuple(_of_a_peak(change, before) for change in changes)
    grounds = StepMoved(name, size, rises)
    moved = Finding("fail", grounds, size, allowed, needs_baseline=True, changes=changes)
    return replace(moved, status="pass", gained=-rise) if rise < 0 else moved


def _of_a_peak(change: Change, before: Sizes) -> Change:
    """A known line that enters or leaves a step's peak may allocate just as it did."""
    if change.kind == "grown" and change.name not in before:
        return replace(change, kind="now at peak")
    return replace(change, kind="now off peak") if change.kind == "gone" else change


def _lost(stored: Sections, now: Sections) -> Finding | None:
    measured = set(map(scenario_of, now))
    lost = [name for name in dict.fromkeys(map(scenario_of, stored)) if name not in measured]
    return Finding("fail", StepsLost(lost), needs_baseline=True) if lost else None


@_of_workload
def worst_request(case: Case, workload: Workload) -> Finding:
    profile, steps = case.profile, list(measured_steps(workload))
    if not steps:
        return _LEFT_OUT
    budget = profile.budget_bytes if profile.stated_kv_cache_bytes is None else None
    smaller = list(_less_profiled(case, steps))
    failures = [*_past_budget(case, steps, budget, smaller), *smaller]
    if failures:
        return replace(failures[0], hidden=tuple(failures[1:]))
    if budget is None:
        return not_measured(Why.KV_CACHE_STATED)
    held = max(held_at(profile, step) for _, step in steps)
    return Finding("pass", WithinBudget(held, budget), held, budget + case.tolerance.of(budget))


def _past_budget(
    case: Case, steps: list[tuple[Scenario, Step]], budget: int | None, causes: Sequence[Finding]
) -> Iterator[Finding]:
    """The worst of each kind of step, so that a known fault of one does not excuse another."""
    profile = case.profile
    limit = profile.device_info.total_bytes if budget is None else budget
    allowed = limit + case.tolerance.of(limit)
    by_subject: dict[str, list[tuple[Scenario, Step]]] = {}
    for scenario, step in steps:
        if held_at(profile, step) > allowed or _ran_out(scenario, step):
            by_subject.setdefault(_subject(step), []).append((scenario, step))
    highest = {name: max(step.peak_bytes for _, step in own) for name, own in by_subject.items()}
    for subject in sorted(highest, key=lambda name: -highest[name]):
        # Scenarios come simplest first.
        scenario, step = next(
            each for each in by_subject[subject] if each[1].peak_bytes > highest[subject] - _ALIKE
        )
        held, ran_out = held_at(profile, step), _ran_out(scenario, step)
        grounds = PastLimit(scenario, step, held, limit, budget is not None, ran_out, causes)
        excess = max(held + highest[subject] - step.peak_bytes - limit, 0)
        fault = fault_of(case, "worst_request", excess, step.largest[:1], subject)
        yield Finding("fail", grounds, held, allowed, fault=fault)


def _ran_out(scenario: Scenario, step: Step) -> bool:
    return scenario.out_of_memory and step is max(scenario.steps, key=lambda s: s.peak_bytes)


def _subject(step: Step) -> str:
    return "forward pass" if step.kind in ("prefill", "decode", "mixed") else step.kind


def _less_profiled(case: Case, steps: list[tuple[Scenario, Step]]) -> Iterator[Finding]:
    """What the profile run gives up goes to the KV cache, and requests still need it."""
    stored, now = case.baseline, case.figures
    if not (stored and stored.limits and now.limits and UNPROFILED in stored.limits):
        return
    was, size = (sum(each.get(UNPROFILED, {}).values()) for each in (stored.limits, now.limits))
    before, after = stored.startup_activation_bytes or 0, now.startup_activation_bytes or 0
    slack = tolerance("peak", case.profile, case.policy).of(before)
    if min(size - was, before - after) <= slack:
        return
    scenario, step = max(steps, key=lambda each: each[1].peak_bytes)
    changes = changes_in(case, "startup_activation_bytes")
    grounds = LessProfiled(scenario, step, after, before, size, was, changes)
    yield Finding("fail", grounds, size, was + slack, needs_baseline=True)


@_of_workload
def kv_leak(case: Case, workload: Workload) -> Finding:
    profile, blocks = case.profile, workload.idle_kv_blocks
    if blocks is None:
        return not_measured(Why.JUDGED_WITH_RANK_0) if profile.rank else _LEFT_OUT
    size = blocks * (profile.kv_cache_bytes or 0) // (profile.kv_cache_blocks or 1)
    allowed = case.tolerance.of(profile.kv_cache_bytes or 0)
    grounds = IdleBlocks(blocks, size, workload.idle_kv_blocks_after)
    if not blocks or 0 < size <= allowed:
        return Finding("pass", grounds, size, allowed)
    return Finding("fail", grounds, size, allowed, fault=fault_of(case, "kv_leak", size))
