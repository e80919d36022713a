"""`out_of_memory` and `headroom`: the room that all owners together leave on the device."""

from pytest_memprofile._checks.case import (
    NOT_YET_RECORDED,
    Case,
    Evidence,
    Finding,
    message,
    no_baseline,
    not_measured,
)
from pytest_memprofile._checks.evidence import PHASES, context_changes
from pytest_memprofile._checks.limits import allowance, table_allowance
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.sizes import format_size


def out_of_memory(case: Case) -> Finding:
    profile, stored = case.profile, case.baseline
    if profile.refusals is None:
        return not_measured("the report is older than this check")
    if not profile.refusals:
        return Finding("pass", "the device refused no allocation", 0)
    refusal = max(profile.refusals, key=lambda each: each.size_bytes)
    size, total = refusal.size_bytes, profile.device_info.total_bytes
    when = f" {PHASES[refusal.phase]}" if profile.is_instance else ""
    headline = (
        f"{profile.name} was refused {format_size(size)}{when}, with "
        f"{format_size(refusal.free_bytes)} of {format_size(total)} free"
    )
    own = refusal.held_bytes if profile.is_instance else profile.peak_bytes
    evidence = [
        *([("where", refusal.line)] if refusal.line else []),
        *_holders(profile, own, max(total - refusal.free_bytes - own, 0)),
    ]
    if not refusal.survived:
        return Finding("fail", message(headline, evidence), size, 0)
    if stored is None:
        return no_baseline(headline, size, evidence)
    if stored.refused_bytes is None:
        return NOT_YET_RECORDED
    allowed = stored.refused_bytes + allowance("refused_bytes", stored, profile, case.policy)
    headline = f"{headline} (baseline {format_size(stored.refused_bytes)})"
    if size <= allowed:
        return Finding("pass", headline, size, allowed)
    evidence += [("cause", "the error was caught, so no peak shows it"), *context_changes(case)]
    return Finding("fail", message(headline, evidence), size, allowed, needs_baseline=True)


def headroom(case: Case) -> Finding:
    profile = case.profile
    if not (now := profile.headroom):
        return not_measured("nothing else of the test's was on the device with it")
    stored = (case.baseline.headroom if case.baseline else None) or {}
    if not (held := [phase for phase in now if phase in stored]):
        is_too_old = case.is_not_yet_recorded("headroom")
        return NOT_YET_RECORDED if is_too_old else not_measured("there is no baseline")
    floors = {
        phase: stored[phase] - table_allowance("headroom", stored[phase], profile, case.policy)
        for phase in held
    }
    phase = min([p for p in held if now[p] < floors[p]] or held, key=now.__getitem__)
    fullest = next(each for each in profile.occupancy if each.phase == phase)
    free, before = now[phase], stored[phase]
    headline = f"only {format_size(free)} of the device is free {PHASES[fullest.phase]}"
    if free >= floors[phase]:
        text = f"{headline.removeprefix('only ')} (baseline {format_size(before)})"
        return Finding("pass", text, free, floors[phase])
    others = profile.device_info.total_bytes - free - fullest.own_bytes
    evidence = [*_holders(profile, fullest.own_bytes, others), *context_changes(case)]
    headline = f"{headline}, down by {format_size(before - free)} (baseline {format_size(before)})"
    return Finding("fail", message(headline, evidence), free, floors[phase], needs_baseline=True)


def _holders(profile: Profile, own: int, others: int) -> Evidence:
    yield "held", f"{format_size(own)} by {profile.name}, {format_size(others)} by others"
    for number, (name, size) in enumerate(sorted(profile.beside.items(), key=lambda n: -n[1])):
        yield "" if number else "others", f"{name}, with {format_size(size)} at its peak"
