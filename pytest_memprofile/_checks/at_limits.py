"""`step_peak`, `worst_request` and `kv_leak`: an engine under the gate's own workload."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import wraps

from pytest_memprofile._checks.case import (
    JUDGED_EARLIER,
    NOT_YET_RECORDED,
    UNFINISHED,
    Case,
    Evidence,
    Finding,
    message,
    no_baseline,
    not_measured,
)
from pytest_memprofile._checks.changes import change_lines, changes_between, changes_in
from pytest_memprofile._checks.evidence import context_changes, kept_lines
from pytest_memprofile._checks.limits import fault_of, step_allowance, tolerance
from pytest_memprofile._data.places import Change, Sizes
from pytest_memprofile._data.profile import Scenario, Step, Workload
from pytest_memprofile._data.sections import Sections
from pytest_memprofile._data.sizes import MiB, format_change, format_size
from pytest_memprofile._data.steps import (
    ASLEEP,
    BETWEEN_STEPS,
    KEPT,
    UNPROFILED,
    gaps_in,
    held_at,
    measured_steps,
    scenario_of,
    step_name,
)

_OTHERS_SHOWN = 3
_ALIKE = 32 * MiB  # of steps this close, the simplest request is shown
_SUBJECTS = {
    KEPT: "what the engine keeps after its limits",
    BETWEEN_STEPS: "outside its steps, the engine's process",
    ASLEEP: "what a sleep after its limits leaves on the device",
}


def _of_workload(check: Callable[[Case, Workload], Finding]) -> Callable[[Case], Finding]:
    @wraps(check)
    def checked(case: Case) -> Finding:
        workload = case.profile.workload
        if case.profile.raised:
            return UNFINISHED
        if workload is None:
            return not_measured("the instance was not taken to its limits; see docs/limits.md")
        if workload.state == "due":
            return not_measured("the engine is taken to its limits as it ends")
        return check(case, workload) if case.profile.first_test else JUDGED_EARLIER

    return checked


@_of_workload
def step_peak(case: Case, workload: Workload) -> Finding:
    now, stored = case.figures.limits or {}, case.baseline and case.baseline.limits
    lost = _lost(stored, now, workload) if stored else None
    if not now:
        return lost or _left_out(workload)
    highest = max(sum(now[step_name(*each)].values()) for each in measured_steps(workload))
    if case.baseline is None:
        return no_baseline(f"the highest step takes {format_size(highest)}", highest)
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
    text = f"none of {len(before)} figures has risen; the highest step takes {format_size(highest)}"
    return Finding("pass", text, highest)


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
    if name not in _SUBJECTS:
        changes = tuple(_of_a_peak(change, before) for change in changes)
    others = sorted(
        (n for n in rises if n != name and rises[n] * rise > 0), key=lambda n: -abs(rises[n])
    )
    also = [f"{other} {format_change(rises[other])}" for other in others[:_OTHERS_SHOWN]]
    also += [f"{len(others) - _OTHERS_SHOWN} more"] if len(others) > _OTHERS_SHOWN else []
    evidence = [
        # The KV cache was sized before any of this, so it costs no token.
        *change_lines(changes, replace(case.profile, kv_cache_tokens=None)),
        *([("also", "; ".join(also))] if also else []),
    ]
    evidence += context_changes(case)
    headline = (
        f"{_SUBJECTS.get(name, name)} takes {format_size(size)}, {'up' if rise > 0 else 'down'} by "
        f"{format_size(abs(rise))} (baseline {format_size(size - rise)})"
    )
    if rise < 0:
        text = message(headline, evidence)
        return Finding("pass", text, size, allowed, True, changes=changes, gained=-rise)
    text = message(headline, [*evidence, *_request_lines_of(workload, scenario_of(name))])
    return Finding("fail", text, size, allowed, needs_baseline=True, changes=changes)


def _of_a_peak(change: Change, before: Sizes) -> Change:
    """A known line that enters or leaves a step's peak may allocate just as it did."""
    if change.kind == "grown" and change.name not in before:
        return replace(change, kind="now at peak")
    return replace(change, kind="now off peak") if change.kind == "gone" else change


def _lost(stored: Sections, now: Sections, workload: Workload) -> Finding | None:
    measured = set(map(scenario_of, now))
    lost = [name for name in dict.fromkeys(map(scenario_of, stored)) if name not in measured]
    if not lost:
        return None
    errors = {scenario.name: scenario.raised for scenario in workload.scenarios if scenario.raised}
    first = next((name for name in lost if name in errors), lost[0])
    why = errors.get(first) or "; ".join(workload.left_out.values())
    headline = (
        f"the baseline holds the steps of {first}, which were not measured: "
        f"{why or 'the engine no longer takes such requests'}"
    )
    rest = [name for name in lost if name != first]
    evidence = [("also", ", ".join(rest))] if rest else []
    evidence += _request_lines_of(workload, first)
    return Finding("fail", message(headline, evidence), needs_baseline=True)


def _left_out(workload: Workload) -> Finding:
    why = next(iter(gaps_in(workload).values()), "no step ran")
    return not_measured(f"the engine could not be taken to its limits: {why}")


@_of_workload
def worst_request(case: Case, workload: Workload) -> Finding:
    profile, steps = case.profile, list(measured_steps(workload))
    if not steps:
        return _left_out(workload)
    budget = profile.budget_bytes if profile.stated_kv_cache_bytes is None else None
    smaller = list(_less_profiled(case, steps))
    cause = [("cause", each.message.partition("\n")[0]) for each in smaller]
    failures = [*_past_budget(case, steps, budget, cause), *smaller]
    if failures:
        return replace(failures[0], hidden=tuple(failures[1:]))
    if budget is None:
        return not_measured("the size of the KV cache was stated, so the engine has no budget")
    held = max(held_at(profile, step) for _, step in steps)
    text = f"its worst request holds {format_size(held)} of its {format_size(budget)}"
    if held > budget:
        text = f"{text}, which is {format_size(held - budget)} over and within the tolerance"
    return Finding("pass", text, held, budget + case.tolerance.of(budget))


def _past_budget(
    case: Case, steps: list[tuple[Scenario, Step]], budget: int | None, cause: Evidence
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
        over = f"{format_size(held - limit)} past its {'device' if budget is None else 'budget'}"
        headline = f"{step_name(scenario, step)} takes {profile.name} {over}"
        if ran_out:
            least = f", at least {over}" if held > limit else ""
            headline = f"{step_name(scenario, step)} runs {profile.name} out of memory{least}"
        evidence = [
            *cause,
            *_account(case, step, held, limit),
            *kept_lines("at peak", step.largest),
            *([("raised", scenario.raised or "")] if ran_out else []),
            *_request_lines(scenario),
            ("fix", "bound that memory, or have the profile run reach it"),
        ]
        excess = max(held + highest[subject] - step.peak_bytes - limit, 0)
        fault = fault_of(case, "worst_request", excess, step.largest[:1], subject)
        yield Finding("fail", message(headline, evidence), held, allowed, fault=fault)


def _ran_out(scenario: Scenario, step: Step) -> bool:
    return scenario.out_of_memory and step is max(scenario.steps, key=lambda s: s.peak_bytes)


def _subject(step: Step) -> str:
    return "forward pass" if step.kind in ("prefill", "decode", "mixed") else step.kind


def _account(case: Case, step: Step, held: int, limit: int) -> Evidence:
    profile, own = case.profile, sum(step.places.values())
    parts = {"weights": profile.weights_bytes, "KV cache": profile.kv_cache_bytes or 0, "step": own}
    parts["other"] = held - sum(parts.values())
    shown = " + ".join(f"{name} {format_size(size)}" for name, size in parts.items() if size > 0)
    yield "peak", f"{format_size(held)} of {format_size(limit)} = {shown}"
    if profile.phase("profile_run"):
        yield "profiled", f"the profile run took {format_size(profile.activation_bytes)}"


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
    headline = (
        f"the profile run takes {format_size(before - after)} less, but requests do not: they need "
        f"{format_size(size)} that it does not see (baseline {format_size(was)})"
    )
    changes = changes_in(case, "startup_activation_bytes")
    evidence = [
        ("figure", f"activation {format_size(before)} → {format_size(after)}"),
        *change_lines(changes, case.profile),
        ("worst", f"{step_name(scenario, step)} takes {format_size(sum(step.places.values()))}"),
        *context_changes(case),
        *_request_lines(scenario),
        ("fix", "profile with the largest step that the scheduler allows"),
    ]
    yield Finding("fail", message(headline, evidence), size, was + slack, needs_baseline=True)


def _request_lines(scenario: Scenario) -> Evidence:
    for number, line in enumerate(scenario.code.splitlines()):
        yield "" if number else "request", line


def _request_lines_of(workload: Workload, name: str) -> Evidence:
    """Empty where the name is no scenario's."""
    return next((_request_lines(each) for each in workload.scenarios if each.name == name), ())


@_of_workload
def kv_leak(case: Case, workload: Workload) -> Finding:
    profile, blocks = case.profile, workload.idle_kv_blocks
    if blocks is None:
        return not_measured("judged with rank 0") if profile.rank else _left_out(workload)
    size = blocks * (profile.kv_cache_bytes or 0) // (profile.kv_cache_blocks or 1)
    allowed = case.tolerance.of(profile.kv_cache_bytes or 0)
    if not blocks or 0 < size <= allowed:
        return Finding("pass", f"with no request, {blocks:,} KV blocks are in use", size, allowed)
    after = workload.idle_kv_blocks_after
    headline = (
        f"with no request, {profile.name} still uses {blocks:,} of its "
        f"{profile.kv_cache_blocks or 0:,} KV blocks ({format_size(size)})"
    )
    evidence = [
        ("first", f"after {after or 'the requests that came before the limits'}"),
        *_request_lines_of(workload, after),
        ("fix", "free a request's blocks however it ends: finished, aborted or preempted"),
    ]
    fault = fault_of(case, "kv_leak", size)
    return Finding("fail", message(headline, evidence), size, allowed, fault=fault)
