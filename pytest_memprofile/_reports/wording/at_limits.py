"""`step_peak`, `worst_request` and `kv_leak`."""

from collections.abc import Sequence
from dataclasses import replace

from pytest_memprofile._checks.at_limits import (
    IdleBlocks,
    LessProfiled,
    PastLimit,
    StepMoved,
    Steps,
    StepsLost,
    WithinBudget,
)
from pytest_memprofile._checks.case import Case, Finding
from pytest_memprofile._data.profile import Scenario, Step
from pytest_memprofile._data.sizes import format_change, format_size
from pytest_memprofile._data.steps import ASLEEP, BETWEEN_STEPS, KEPT, scenario_of, step_name
from pytest_memprofile._reports.wording.evidence import (
    change_lines,
    context_changes,
    kept_lines,
)
from pytest_memprofile._reports.wording.text import Evidence, Text, describe, unheld, words

_OTHERS_SHOWN = 3
_SUBJECTS = {
    KEPT: "what the engine keeps after its limits",
    BETWEEN_STEPS: "outside its steps, the engine's process",
    ASLEEP: "what a sleep after its limits leaves on the device",
}


@words.register
def _steps(steps: Steps, found: Finding, _: Case) -> Text:
    highest = f"the highest step takes {format_size(steps.highest)}"
    if found.baseline_missing:
        return Text(unheld(highest))
    return Text(f"none of {steps.compared} figures has risen; {highest}")


@words.register
def _moved(moved: StepMoved, found: Finding, case: Case) -> Text:
    name, size, rises = moved.name, moved.size, moved.rises
    rise = rises[name]
    others = sorted(
        (n for n in rises if n != name and rises[n] * rise > 0), key=lambda n: -abs(rises[n])
    )
    also = [f"{other} {format_change(rises[other])}" for other in others[:_OTHERS_SHOWN]]
    also += [f"{len(others) - _OTHERS_SHOWN} more"] if len(others) > _OTHERS_SHOWN else []
    evidence = [
        # The KV cache was sized before any of this, so it costs no token.
        *change_lines(found.changes, replace(case.profile, kv_cache_tokens=None)),
        *([("also", "; ".join(also))] if also else []),
        *context_changes(case),
        *(() if found.gained else _request_lines_of(case, scenario_of(name))),
    ]
    headline = (
        f"{_SUBJECTS.get(name, name)} takes {format_size(size)}, {'up' if rise > 0 else 'down'} by "
        f"{format_size(abs(rise))} (baseline {format_size(size - rise)})"
    )
    return Text(headline, evidence)


@words.register
def _lost(lost: StepsLost, _: Finding, case: Case) -> Text:
    errors = {scenario.name: scenario.raised for scenario in _scenarios(case) if scenario.raised}
    first = next((name for name in lost.scenarios if name in errors), lost.scenarios[0])
    left_out = case.profile.workload.left_out if case.profile.workload else {}
    why = errors.get(first) or "; ".join(left_out.values())
    headline = (
        f"the baseline holds the steps of {first}, which were not measured: "
        f"{why or 'the engine no longer takes such requests'}"
    )
    rest = [name for name in lost.scenarios if name != first]
    also = [("also", ", ".join(rest))] if rest else []
    return Text(headline, [*also, *_request_lines_of(case, first)])


@words.register
def _within_budget(worst: WithinBudget, _: Finding, __: Case) -> Text:
    held, budget = worst.held, worst.budget
    text = f"its worst request holds {format_size(held)} of its {format_size(budget)}"
    if held > budget:
        text += f", which is {format_size(held - budget)} over and within the tolerance"
    return Text(text)


@words.register
def _past_limit(past: PastLimit, _: Finding, case: Case) -> Text:
    name, step = case.profile.name, step_name(past.scenario, past.step)
    excess = past.held - past.limit
    over = f"{format_size(excess)} past its {'budget' if past.is_budget else 'device'}"
    headline = f"{step} takes {name} {over}"
    if past.ran_out:
        headline = f"{step} runs {name} out of memory" + f", at least {over}" * (excess > 0)
    evidence = [
        *(("cause", describe(cause, case).headline) for cause in past.causes),
        *_account(case, past.step, past.held, past.limit),
        *kept_lines("at peak", past.step.largest),
        *([("raised", past.scenario.raised or "")] if past.ran_out else []),
        *_request_lines(past.scenario),
        ("fix", "bound that memory, or have the profile run reach it"),
    ]
    return Text(headline, evidence)


def _account(case: Case, step: Step, held: int, limit: int) -> Evidence:
    profile, own = case.profile, sum(step.places.values())
    parts = {"weights": profile.weights_bytes, "KV cache": profile.kv_cache_bytes or 0, "step": own}
    parts["other"] = held - sum(parts.values())
    shown = " + ".join(f"{name} {format_size(size)}" for name, size in parts.items() if size > 0)
    yield "peak", f"{format_size(held)} of {format_size(limit)} = {shown}"
    if profile.phase("profile_run"):
        yield "profiled", f"the profile run took {format_size(profile.activation_bytes)}"


@words.register
def _less_profiled(less: LessProfiled, _: Finding, case: Case) -> Text:
    before, after, step = less.stored_activation, less.activation, less.step
    headline = (
        f"the profile run takes {format_size(before - after)} less, but requests do not: they need "
        f"{format_size(less.unprofiled)} that it does not see "
        f"(baseline {format_size(less.stored_unprofiled)})"
    )
    worst = f"{step_name(less.scenario, step)} takes {format_size(sum(step.places.values()))}"
    evidence = [
        ("figure", f"activation {format_size(before)} → {format_size(after)}"),
        *change_lines(less.changes, case.profile),
        ("worst", worst),
        *context_changes(case),
        *_request_lines(less.scenario),
        ("fix", "profile with the largest step that the scheduler allows"),
    ]
    return Text(headline, evidence)


@words.register
def _idle_blocks(idle: IdleBlocks, found: Finding, case: Case) -> Text:
    if found.status == "pass":
        return Text(f"with no request, {idle.count:,} KV blocks are in use")
    headline = (
        f"with no request, {case.profile.name} still uses {idle.count:,} of its "
        f"{case.profile.kv_cache_blocks or 0:,} KV blocks ({format_size(idle.size)})"
    )
    evidence = [
        ("first", f"after {idle.first_after or 'the requests that came before the limits'}"),
        *_request_lines_of(case, idle.first_after),
        ("fix", "free a request's blocks however it ends: finished, aborted or preempted"),
    ]
    return Text(headline, evidence)


def _scenarios(case: Case) -> Sequence[Scenario]:
    return case.profile.workload.scenarios if case.profile.workload else ()


def _request_lines(scenario: Scenario) -> Evidence:
    for number, line in enumerate(scenario.code.splitlines()):
        yield "" if number else "request", line


def _request_lines_of(case: Case, name: str) -> Evidence:
    """Empty where the name is no scenario's."""
    return next((_request_lines(each) for each in _scenarios(case) if each.name == name), ())
