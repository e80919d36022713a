"""`teardown`, `sleep` and `stray_device`."""

from dataclasses import replace

from pytest_memprofile._checks.case import Case, Finding
from pytest_memprofile._checks.unreleased import (
    Freed,
    Left,
    LeftAsleep,
    LeftMore,
    Strayed,
    Survivors,
)
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._reports.wording.evidence import (
    PHASES,
    change_lines,
    context_changes,
    kept_lines,
)
from pytest_memprofile._reports.wording.text import Text, words


@words.register
def _survivors(survivors: Survivors, _: Finding, case: Case) -> Text:
    evidence = [
        *(("alive", process) for process in survivors.processes),
        ("fix", "end and join every worker at shutdown"),
    ]
    return Text(f"{case.profile.name} was closed, but not all of its processes ended", evidence)


@words.register
def _left(left: Left, found: Finding, case: Case) -> Text:
    closed, size = left.teardown, format_size(left.teardown.left_bytes)
    if not left.is_closed:
        return Text(f"leaves {size}")
    holds = f"holds {size} after it was closed (allowed {format_size(found.allowed or 0)})"
    if found.status == "pass":
        return Text(holds)
    headline = f"{case.profile.name} still {holds}"
    if found.status == "warn":
        fix = "fix", "start it with the fixture, which clears them, or in a process of its own"
        headline += ", in caches that the engine itself never clears"
        return Text(headline, [*kept_lines("kept", closed.known), fix])
    known = f"{format_size(closed.known_bytes)} in the engine's own caches"
    evidence = [
        *kept_lines("kept", closed.kept),
        *([("also", known)] if closed.known_bytes else []),
        ("fix", "clear that reference at shutdown"),
    ]
    return Text(headline, evidence)


@words.register
def _left_more(left: LeftMore, found: Finding, case: Case) -> Text:
    what = "after it was closed" if left.is_closed else "allocated when it is over"
    headline = (
        f"{case.profile.name} leaves {format_size(left.size)} {what}, up by "
        f"{format_size(left.size - left.stored)} (baseline {format_size(left.stored)})"
    )
    changes = change_lines(found.changes, replace(case.profile, kv_cache_tokens=None))
    return Text(headline, [*changes, *context_changes(case)])


@words.register
def _freed(freed: Freed, found: Finding, case: Case) -> Text:
    profile, slept = case.profile, freed.sleep
    gave = f"sleep at level {slept.level} gave back {format_size(slept.freed_bytes)}"
    if found.status == "pass":
        return Text(f"{gave} of {format_size(freed.due)}")
    weights, cache = format_size(profile.weights_bytes), format_size(profile.kv_cache_bytes or 0)
    evidence = [
        ("due", f"weights {weights} + KV cache {cache}"),
        *kept_lines("awake", slept.kept),
        ("fix", "allocate the weights and the KV cache inside the sleep allocator's pools"),
    ]
    return Text(f"{gave}, {format_size(freed.due - slept.freed_bytes)} too little", evidence)


@words.register
def _left_asleep(left: LeftAsleep, found: Finding, case: Case) -> Text:
    headline = (
        f"asleep, {case.profile.name} still holds {format_size(left.size)}, up by "
        f"{format_size(left.size - left.stored)} (baseline {format_size(left.stored)}, "
        f"allowed {format_size(found.allowed or 0)})"
    )
    evidence = [
        *kept_lines("awake", left.sleep.kept),
        *context_changes(case),
        ("fix", "release graphs, workspaces and communicators before the sleep"),
    ]
    return Text(headline, evidence)


@words.register
def _strayed(strayed: Strayed, _: Finding, case: Case) -> Text:
    worst, home = strayed.worst, case.profile.device_info.index
    if worst is None:
        return Text(f"stayed on device {home}")
    headline = (
        f"{case.profile.key} belongs on device {home} "
        f"but took {format_size(worst.peak_bytes)} of device {worst.index}"
    )
    evidence = [
        ("when", PHASES[worst.phase]),
        *kept_lines("kept", worst.kept),
        ("fix", "select the rank's device before any other call to the device, in every thread"),
    ]
    return Text(headline, evidence)
