"""`out_of_memory` and `headroom`: the room that all owners together leave on the device."""

from dataclasses import dataclass

from pytest_memprofile._checks.case import (
    NOT_YET_RECORDED,
    Case,
    Finding,
    Why,
    no_baseline,
    not_measured,
)
from pytest_memprofile._checks.limits import allowance, table_allowance
from pytest_memprofile._data.profile import Occupancy, Refusal


@dataclass(frozen=True)
class Refused:
    largest: Refusal | None
    stored: int | None = None


@dataclass(frozen=True)
class Headroom:
    fullest: Occupancy
    free: int
    stored: int


def out_of_memory(case: Case) -> Finding:
    profile, stored = case.profile, case.baseline
    if profile.refusals is None:
        return not_measured(Why.OLDER_REPORT)
    if not profile.refusals:
        return Finding("pass", Refused(None), 0)
    refusal = max(profile.refusals, key=lambda each: each.size_bytes)
    size = refusal.size_bytes
    if not refusal.survived:
        return Finding("fail", Refused(refusal), size, 0)
    if stored is None:
        return no_baseline(Refused(refusal), size)
    if stored.refused_bytes is None:
        return NOT_YET_RECORDED
    allowed = stored.refused_bytes + allowance("refused_bytes", stored, profile, case.policy)
    grounds = Refused(refusal, stored.refused_bytes)
    if size <= allowed:
        return Finding("pass", grounds, size, allowed)
    return Finding("fail", grounds, size, allowed, needs_baseline=True)


def headroom(case: Case) -> Finding:
    profile = case.profile
    if not (now := profile.headroom):
        return not_measured(Why.ALONE_ON_DEVICE)
    stored = (case.baseline.headroom if case.baseline else None) or {}
    if not (held := [phase for phase in now if phase in stored]):
        is_too_old = case.is_not_yet_recorded("headroom")
        return NOT_YET_RECORDED if is_too_old else not_measured(Why.NO_BASELINE)
    floors = {
        phase: stored[phase] - table_allowance("headroom", stored[phase], profile, case.policy)
        for phase in held
    }
    phase = min([p for p in held if now[p] < floors[p]] or held, key=now.__getitem__)
    fullest = next(each for each in profile.occupancy if each.phase == phase)
    grounds = Headroom(fullest, now[phase], stored[phase])
    if now[phase] >= floors[phase]:
        return Finding("pass", grounds, now[phase], floors[phase])
    return Finding("fail", grounds, now[phase], floors[phase], needs_baseline=True)
