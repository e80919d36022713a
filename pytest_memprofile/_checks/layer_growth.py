"""`layer_growth`: memory that stays allocated from one layer to the next."""

from dataclasses import dataclass, replace
from typing import Literal

from pytest_memprofile._checks.case import (
    JUDGED_EARLIER,
    NOT_YET_RECORDED,
    Case,
    Finding,
    Why,
    no_baseline,
    not_measured,
)
from pytest_memprofile._checks.changes import changes_between
from pytest_memprofile._checks.limits import fault_of
from pytest_memprofile._data.figures import MEAN
from pytest_memprofile._data.places import Change
from pytest_memprofile._data.profile import Stack
from pytest_memprofile._data.sections import growth_of


@dataclass(frozen=True)
class LayerGrowth:
    stack: Stack
    size: int
    is_mean: bool  # or else that of its typical layer
    stored: int | None
    tolerated: int  # by its baseline
    held_by: Literal["baseline", "limit", "autograd"] = "baseline"
    changes: tuple[Change, ...] = ()
    others: tuple[str, ...] = ()  # stacks that fail too


@dataclass(frozen=True)
class NeverAlone:
    stacks: tuple[str, ...]


def layer_growth(case: Case) -> Finding:
    profile = case.profile
    stacks = [s for s in profile.stacks if profile.first_test or s.phase == "requests"]
    if not stacks:
        if profile.concurrent_stacks:
            return Finding("warn", NeverAlone(profile.concurrent_stacks))
        if profile.compiled_stacks:
            return not_measured(Why.COMPILED_LAYERS)
        if profile.stacks:
            return JUDGED_EARLIER
        return not_measured(Why.NO_LAYERS)
    findings = [(_judge(case, stack), stack) for stack in stacks]
    findings.sort(key=lambda pair: _severity(pair[0]), reverse=True)
    worst, stack = findings[0]
    if failures := [
        replace(f, changes=_changes(case, s)) for f, s in findings if f.status == "fail"
    ]:
        worst = replace(failures[0], hidden=tuple(failures[1:]))
    others = [s.path for f, s in findings if f.status == "fail" and s.path != stack.path]
    if others and isinstance(worst.grounds, LayerGrowth):
        return replace(worst, grounds=replace(worst.grounds, others=tuple(dict.fromkeys(others))))
    return worst


def _severity(finding: Finding) -> tuple[bool, bool, bool, bool, int]:
    failed, warned = finding.status == "fail", finding.status == "warn"
    beyond_baselines = not finding.needs_baseline
    return failed, warned, beyond_baselines, not finding.baseline_missing, finding.measured or 0


def _judge(case: Case, stack: Stack) -> Finding:
    """By its typical layer, and by its mean."""
    stored, growth = case.baseline, stack.growth_bytes_per_layer
    before = stored.growth(stack.phase, stack.path) if stored else None
    typical = _hold(case, stack, growth, before, is_mean=False)
    if typical.needs_baseline and case.is_not_yet_recorded(growth_of(stack.path, stack.phase)):
        return NOT_YET_RECORDED
    if typical.status == "fail" or (growth := stack.mean_growth_bytes_per_layer or 0) == 0:
        return typical
    before = stored.mean_growth(stack.phase, stack.path) if stored else None
    whole = _hold(case, stack, growth, before, is_mean=True)
    mean = growth_of(stack.path + MEAN, stack.phase)
    is_unheld = whole.needs_baseline and case.is_not_yet_recorded(mean)
    return typical if whole.status == "pass" or is_unheld else whole


def _hold(case: Case, stack: Stack, growth: int, stored: int | None, *, is_mean: bool) -> Finding:
    allowed = (stored or 0) + case.tolerance.of(stored or 0)
    grounds = LayerGrowth(stack, growth, is_mean, stored, allowed)
    limit = case.policy.max_layer_growth
    fault = fault_of(case, "layer_growth", growth, stack.kept, f"{stack.path} in {stack.phase}")

    is_typical = growth == stack.growth_bytes_per_layer
    if stack.autograd and stack.phase == "profile_run" and growth > 0 and is_typical:
        return Finding("fail", replace(grounds, held_by="autograd"), growth, 0, fault=fault)
    if limit is not None and growth > limit:
        return Finding("fail", replace(grounds, held_by="limit"), growth, limit, fault=fault)
    if growth <= allowed:
        return Finding("pass", grounds, growth, allowed)
    if stored is None:
        return no_baseline(grounds, growth)
    # Against a baseline of nothing, all that is kept is new, and the stack lists it.
    changes = _changes(case, stack) if stored and is_typical else ()
    return Finding("fail", replace(grounds, changes=changes), growth, allowed, needs_baseline=True)


def _changes(case: Case, stack: Stack) -> tuple[Change, ...]:
    if case.baseline is None or not case.by_place:
        return ()
    section = growth_of(stack.path, stack.phase)
    before, after = ((f.places or {}).get(section, {}) for f in (case.baseline, case.figures))
    rise = stack.growth_bytes_per_layer - (case.baseline.growth(stack.phase, stack.path) or 0)
    places = {kept.place.name: kept.place for kept in stack.kept if kept.place}
    return changes_between(case, before, after, rise, places | (case.profile.places or {}))
