"""`host`: the host memory that an instance holds, against its stored figures."""

from dataclasses import dataclass, replace

from pytest_memprofile._checks.case import (
    NOT_YET_RECORDED,
    UNFINISHED,
    Case,
    Finding,
    Why,
    no_baseline,
    not_measured,
)
from pytest_memprofile._data.host import TOTALS, Rise, moments_of, rises, stored_at
from pytest_memprofile._data.matching import NEGLIGIBLE
from pytest_memprofile._data.places import Change
from pytest_memprofile._data.profile import HostMemory


@dataclass(frozen=True)
class HostSteady:
    size: int  # its highest rise; with no baseline, the most that it holds


@dataclass(frozen=True)
class HostRose:
    rises: list[tuple[str, Rise]]  # with their moments; the first is at fault
    memory: HostMemory  # at the first's moment


def host(case: Case) -> Finding:
    profile = case.profile
    if profile.raised:
        return UNFINISHED
    if not (moments := dict(moments_of(profile))):
        return not_measured(Why.HOST_NOT_COUNTED)
    if case.baseline is None:
        most = max(sum(_of_holders(memory)) for memory in moments.values())
        unheld = no_baseline(HostSteady(most), most)
        return unheld if most > case.tolerance.of(0) else not_measured(Why.NO_BASELINE)
    if case.baseline.host is None:
        return NOT_YET_RECORDED
    found = [
        (moment, rise)
        for moment, memory in moments.items()
        for rise in rises(memory, stored_at(case.baseline.host, moment), profile, case.tolerance)
    ]
    # A total has its holders' rises in it too, and does not name them.
    over = sorted(
        ((moment, rise) for moment, rise in found if rise.size > rise.allowed),
        key=lambda pair: (not pair[1].names.keys().isdisjoint(TOTALS), -pair[1].size),
    )
    if not over:
        _, rise = max(found, key=lambda pair: pair[1].size / (pair[1].allowed + 1))
        return Finding("pass", HostSteady(rise.size), rise.size, rise.allowed)
    changes = {
        change: None
        for moment, rise in over
        for name in rise.names
        for change in lines_of(moments[moment], name, rise)
    }
    moment, rise = over[0]
    grounds = HostRose(over, moments[moment])
    return Finding(
        "fail", grounds, rise.size, rise.allowed, needs_baseline=True, changes=tuple(changes)
    )


def lines_of(memory: HostMemory, holder: str, rise: Rise) -> list[Change]:
    """A baseline has a holder's total alone, so any of its lines may be the one that grew."""
    most = rise.names[holder]
    lines = memory.lines.get(holder, ()) if most >= NEGLIGIBLE else ()
    return [replace(line, change_bytes=min(line.change_bytes, most)) for line in lines]


def _of_holders(memory: HostMemory) -> list[int]:
    return [size for name, size in memory.added.items() if name not in TOTALS and size > 0]
