"""`teardown`, `sleep` and `stray_device`: memory held where or when none should be."""

from dataclasses import dataclass, replace

from pytest_memprofile._checks.case import (
    Case,
    Finding,
    Why,
    not_measured,
)
from pytest_memprofile._checks.changes import changes_between
from pytest_memprofile._checks.limits import allowance, fault_of, table_allowance
from pytest_memprofile._data.figures import ANY_PEAK, Figures
from pytest_memprofile._data.profile import Sleep, Stray, Teardown


@dataclass(frozen=True)
class Survivors:
    processes: tuple[str, ...]


@dataclass(frozen=True)
class Left:
    teardown: Teardown
    is_closed: bool  # an owner that is no engine just ends


@dataclass(frozen=True)
class LeftMore:
    size: int
    stored: int
    is_closed: bool


@dataclass(frozen=True)
class Freed:
    sleep: Sleep
    due: int


@dataclass(frozen=True)
class LeftAsleep:
    sleep: Sleep
    size: int
    stored: int


@dataclass(frozen=True)
class Strayed:
    worst: Stray | None  # None if it stayed on its device


def teardown(case: Case) -> Finding:
    closed = case.profile.teardown
    if closed is None:
        return not_measured(Why.NOT_CLOSED)
    left, more = _left_after_close(case, closed), _more_than_stored(case, closed)
    if more:
        left = replace(left, hidden=(more,)) if left.status == "fail" else more
    if not closed.survivors:
        return left
    fault = fault_of(case, "teardown", 0, subject=f"processes left: {len(closed.survivors)}")
    hidden = (left, *left.hidden) if left.status == "fail" else ()
    grounds = Survivors(closed.survivors)
    return Finding("fail", grounds, left.measured, left.allowed, fault=fault, hidden=hidden)


def _more_than_stored(case: Case, closed: Teardown) -> Finding | None:
    profile, stored = case.profile, case.baseline.left if case.baseline else None
    if stored is None:
        return None
    size, before = sum(closed.places.values()), sum(stored.values())
    allowed = before + table_allowance("left", before, profile, case.policy)
    if size <= allowed:
        return None
    places = {
        group.name: replace(group.place, tensor=group.tensor, holder=group.holder)
        for group in reversed((*closed.kept, *closed.known))
        if group.place
    }
    alone = replace(
        case, baseline=Figures(places={"left": stored}), figures=replace(case.figures, places={})
    )
    changes = changes_between(alone, stored, closed.places, size - before, places)
    grounds = LeftMore(size, before, _is_closed(case))
    return Finding("fail", grounds, size, allowed, needs_baseline=True, changes=changes)


def _is_closed(case: Case) -> bool:
    return case.profile.is_engine or case.profile.engine == "factory"


def _left_after_close(case: Case, closed: Teardown) -> Finding:
    """Whatever the baseline says, so that a first update cannot store a whole model as normal."""
    grounds, size = Left(closed, _is_closed(case)), closed.left_bytes
    if not grounds.is_closed:
        return Finding("pass", grounds, size)
    allowed = case.tolerance.of(case.profile.weights_bytes)
    allowed += case.baseline.explained.get(ANY_PEAK, 0) if case.baseline else 0
    if size - closed.known_bytes <= allowed:
        return Finding("pass" if size <= allowed else "warn", grounds, size, allowed)
    fault = fault_of(case, "teardown", size - closed.known_bytes, closed.kept)
    return Finding("fail", grounds, size, allowed, fault=fault)


def sleep(case: Case) -> Finding:
    profile, slept = case.profile, case.profile.sleep
    if slept is None:
        return not_measured(Why.NOT_PUT_TO_SLEEP)
    due = profile.weights_bytes + (profile.kv_cache_bytes or 0)
    floor = due - case.tolerance.of(profile.weights_bytes)
    if slept.freed_bytes >= floor:
        passed = Finding("pass", Freed(slept, due), slept.freed_bytes, floor)
        return _too_much_left(case, slept) or passed
    fault = fault_of(case, "sleep", due - slept.freed_bytes, slept.kept)
    hidden = tuple(filter(None, [_too_much_left(case, slept)]))
    return Finding("fail", Freed(slept, due), slept.freed_bytes, floor, fault=fault, hidden=hidden)


def _too_much_left(case: Case, slept: Sleep) -> Finding | None:
    stored, left = case.baseline, slept.left_bytes
    if stored is None or (before := stored.sleep_left_bytes) is None or left is None:
        return None
    allowed = before + allowance("sleep_left_bytes", stored, case.profile, case.policy)
    if left <= allowed:
        return None
    return Finding("fail", LeftAsleep(slept, left, before), left, allowed, needs_baseline=True)


def stray_device(case: Case) -> Finding:
    profile = case.profile
    if profile.strays is None:
        return not_measured(Why.ONE_DEVICE)
    allowed = case.tolerance.of(profile.weights_bytes)
    worst = max(profile.strays, key=lambda stray: stray.peak_bytes, default=None)
    if worst is None or worst.peak_bytes <= allowed:
        return Finding("pass", Strayed(None), worst.peak_bytes if worst else 0, allowed)
    # One fault for all devices, since their numbers depend on the lease.
    size = sum(stray.peak_bytes for stray in profile.strays)
    fault = fault_of(case, "stray_device", size, (k for s in profile.strays for k in s.kept))
    return Finding("fail", Strayed(worst), worst.peak_bytes, allowed, fault=fault)
