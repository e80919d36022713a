"""`teardown`, `sleep` and `stray_device`: memory held where or when none should be."""

from dataclasses import replace

from pytest_memprofile._checks.case import Case, Finding, message, not_measured
from pytest_memprofile._checks.changes import change_lines, changes_between
from pytest_memprofile._checks.evidence import PHASES, context_changes, kept_lines
from pytest_memprofile._checks.limits import allowance, fault_of, table_allowance
from pytest_memprofile._data.figures import ANY_PEAK, Figures
from pytest_memprofile._data.profile import Sleep, Teardown
from pytest_memprofile._data.sizes import format_size


def teardown(case: Case) -> Finding:
    profile, closed = case.profile, case.profile.teardown
    if closed is None:
        return not_measured("the test did not close the instance")
    left, more = _left_after_close(case, closed), _more_than_stored(case, closed)
    if more:
        left = replace(left, hidden=(more,)) if left.status == "fail" else more
    if not closed.survivors:
        return left
    headline = f"{profile.name} was closed, but not all of its processes ended"
    evidence = [
        *(("alive", survivor) for survivor in closed.survivors),
        ("fix", "end and join every worker at shutdown"),
    ]
    fault = fault_of(case, "teardown", 0, subject=f"processes left: {len(closed.survivors)}")
    text, hidden = (
        message(headline, evidence),
        (left, *left.hidden) if left.status == "fail" else (),
    )
    return Finding("fail", text, left.measured, left.allowed, fault=fault, hidden=hidden)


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
    what = "after it was closed" if _is_closed(case) else "allocated when it is over"
    headline = (
        f"{profile.name} leaves {format_size(size)} {what}, up by {format_size(size - before)} "
        f"(baseline {format_size(before)})"
    )
    evidence = [
        *change_lines(changes, replace(profile, kv_cache_tokens=None)),
        *context_changes(case),
    ]
    return Finding("fail", message(headline, evidence), size, allowed, True, changes=changes)


def _is_closed(case: Case) -> bool:
    return case.profile.is_engine or case.profile.engine == "factory"


def _left_after_close(case: Case, closed: Teardown) -> Finding:
    """Whatever the baseline says, so that a first update cannot store a whole model as normal."""
    profile = case.profile
    if not _is_closed(case):
        return Finding("pass", f"leaves {format_size(closed.left_bytes)}", closed.left_bytes)
    allowed = case.tolerance.of(profile.weights_bytes)
    allowed += case.baseline.explained.get(ANY_PEAK, 0) if case.baseline else 0
    text = f"{format_size(closed.left_bytes)} after it was closed (allowed {format_size(allowed)})"
    if closed.left_bytes <= allowed:
        return Finding("pass", f"holds {text}", closed.left_bytes, allowed)
    if closed.left_bytes - closed.known_bytes <= allowed:
        headline = (
            f"{profile.name} still holds {text}, in caches that the engine itself never clears"
        )
        fix = "fix", "start it with the fixture, which clears them, or in a process of its own"
        text = message(headline, [*kept_lines("kept", closed.known), fix])
        return Finding("warn", text, closed.left_bytes, allowed)
    evidence = [*kept_lines("kept", closed.kept), ("fix", "clear that reference at shutdown")]
    if closed.known_bytes:
        evidence.insert(
            -1, ("also", f"{format_size(closed.known_bytes)} in the engine's own caches")
        )
    text = message(f"{profile.name} still holds {text}", evidence)
    fault = fault_of(case, "teardown", closed.left_bytes - closed.known_bytes, closed.kept)
    return Finding("fail", text, closed.left_bytes, allowed, fault=fault)


def sleep(case: Case) -> Finding:
    profile, slept = case.profile, case.profile.sleep
    if slept is None:
        return not_measured("the test did not put the instance to sleep")
    cache = profile.kv_cache_bytes or 0
    due = profile.weights_bytes + cache
    floor = due - case.tolerance.of(profile.weights_bytes)
    freed = f"sleep at level {slept.level} gave back {format_size(slept.freed_bytes)}"
    if slept.freed_bytes >= floor:
        passed = Finding("pass", f"{freed} of {format_size(due)}", slept.freed_bytes, floor)
        return _too_much_left(case, slept) or passed
    evidence = [
        ("due", f"weights {format_size(profile.weights_bytes)} + KV cache {format_size(cache)}"),
        *kept_lines("awake", slept.kept),
        ("fix", "allocate the weights and the KV cache inside the sleep allocator's pools"),
    ]
    text = message(f"{freed}, {format_size(due - slept.freed_bytes)} too little", evidence)
    fault = fault_of(case, "sleep", due - slept.freed_bytes, slept.kept)
    hidden = tuple(filter(None, [_too_much_left(case, slept)]))
    return Finding("fail", text, slept.freed_bytes, floor, fault=fault, hidden=hidden)


def _too_much_left(case: Case, slept: Sleep) -> Finding | None:
    stored, left = case.baseline, slept.left_bytes
    if stored is None or (before := stored.sleep_left_bytes) is None or left is None:
        return None
    allowed = before + allowance("sleep_left_bytes", stored, case.profile, case.policy)
    if left <= allowed:
        return None
    headline = (
        f"asleep, {case.profile.name} still holds {format_size(left)}, up by "
        f"{format_size(left - before)} (baseline {format_size(before)}, "
        f"allowed {format_size(allowed)})"
    )
    evidence = [
        *kept_lines("awake", slept.kept),
        *context_changes(case),
        ("fix", "release graphs, workspaces and communicators before the sleep"),
    ]
    return Finding("fail", message(headline, evidence), left, allowed, needs_baseline=True)


def stray_device(case: Case) -> Finding:
    profile = case.profile
    if profile.strays is None:
        return not_measured("only one device is visible")
    allowed = case.tolerance.of(profile.weights_bytes)
    home = profile.device_info.index
    worst = max(profile.strays, key=lambda stray: stray.peak_bytes, default=None)
    if worst is None or worst.peak_bytes <= allowed:
        return Finding(
            "pass", f"stayed on device {home}", worst.peak_bytes if worst else 0, allowed
        )
    # One fault for all devices, since their numbers depend on the lease.
    size = sum(stray.peak_bytes for stray in profile.strays)
    fault = fault_of(case, "stray_device", size, (k for s in profile.strays for k in s.kept))
    headline = (
        f"{profile.key} belongs on device {home} "
        f"but took {format_size(worst.peak_bytes)} of device {worst.index}"
    )
    evidence = [
        ("when", PHASES[worst.phase]),
        *kept_lines("kept", worst.kept),
        ("fix", "select the rank's device before any other call to the device, in every thread"),
    ]
    return Finding("fail", message(headline, evidence), worst.peak_bytes, allowed, fault=fault)
