"""The part of `peak` that holds each method's highest call."""

from dataclasses import dataclass, replace

from pytest_memprofile._checks.case import (
    NOT_YET_RECORDED,
    Case,
    Finding,
)
from pytest_memprofile._checks.changes import changes_between
from pytest_memprofile._checks.limits import call_allowance
from pytest_memprofile._data.figures import COMPILE_CACHE, Figures, phases_as_calls
from pytest_memprofile._data.places import Place
from pytest_memprofile._data.profile import REST_OF_PROCESS, Call, Profile


@dataclass(frozen=True)
class HighestCall:
    call: Call
    stored: int


def highest_call(case: Case) -> Finding | None:
    """Of the one that rose the most."""
    if case.baseline is None:
        return None
    calls, caches = case.profile.calls, (case.baseline.context, case.profile.context)
    # Compiling takes memory of its own.
    if case.profile.first_test and len({each.get(COMPILE_CACHE) for each in caches}) == 1:
        calls += tuple(phases_as_calls(case.profile))
    if not calls:
        return None
    if case.is_not_yet_recorded("calls"):
        return NOT_YET_RECORDED
    findings = [_hold(case, case.baseline, call) for call in calls]
    return max(findings, key=lambda found: (found.measured or 0) - (found.allowed or 0))


def _hold(case: Case, stored: Figures, call: Call) -> Finding:
    profile, now = case.profile, case.figures.calls
    # A method that the baseline lacks may be one of its own, under a new name.
    gone = [places for name, places in stored.calls.items() if name not in now]
    before = stored.calls.get(call.name) or max(gone, key=lambda p: sum(p.values()), default={})
    was, size = sum(before.values()), call.peak_bytes
    allowed = was + call_allowance(was, profile, case.policy)
    allowed += stored.explained.get("calls", 0)
    grounds = HighestCall(call, was)
    if call.least_bytes <= allowed:
        return Finding("pass", grounds, call.least_bytes, allowed)
    known = replace(stored, places={**(stored.places or {}), **stored.calls})
    changes = changes_between(
        replace(case, baseline=known, figures=replace(case.figures, places={})),
        before,
        now.get(call.name, {}),
        size - was,
        profile.places or {} if call.name == REST_OF_PROCESS else _without_holders(profile),
    )
    return Finding("fail", grounds, call.least_bytes, allowed, needs_baseline=True, changes=changes)


def _without_holders(profile: Profile) -> dict[str, Place]:
    """Those are of what a line's other allocations keep."""
    return {name: replace(place, tensor=None) for name, place in (profile.places or {}).items()}
