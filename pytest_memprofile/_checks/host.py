"""`host`: the host memory that an instance holds, against its stored figures."""

from dataclasses import replace

from pytest_memprofile._checks.case import (
    NOT_YET_RECORDED,
    UNFINISHED,
    Case,
    Finding,
    message,
    no_baseline,
    not_measured,
)
from pytest_memprofile._checks.evidence import context_changes
from pytest_memprofile._data.host import TOTALS, Rise, moments_of, rises, stored_at
from pytest_memprofile._data.matching import NEGLIGIBLE
from pytest_memprofile._data.places import Change
from pytest_memprofile._data.profile import HostMemory
from pytest_memprofile._data.sizes import format_change, format_size

_SHOWN = 6  # holders, and lines of each


def host(case: Case) -> Finding:
    profile = case.profile
    if profile.raised:
        return UNFINISHED
    if not (moments := dict(moments_of(profile))):
        return not_measured("its host memory was not counted")
    if case.baseline is None:
        most = max(sum(_of_holders(memory)) for memory in moments.values())
        unheld = no_baseline(f"{profile.name} holds {format_size(most)} of host buffers", most)
        return unheld if most > case.tolerance.of(0) else not_measured("there is no baseline")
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
        text = f"host memory is up by {format_size(rise.size)} at most"
        return Finding("pass", f"{text} (allowed {format_size(rise.allowed)})", *rise[:2])
    first = _failure(case, *over[0], moments[over[0][0]])
    changes = {
        change: None
        for moment, rise in over
        for name in rise.names
        for change in _lines(moments[moment], name, rise)
    }
    others = [("also", f"{format_change(rise.size)} {_where(at, rise)}") for at, rise in over[1:]]
    fix = "fix", "free it, or record it if it is meant to stay"
    text = message(first.message, [*others, *context_changes(case), fix])
    return replace(first, message=text, changes=tuple(changes))


def _lines(memory: HostMemory, holder: str, rise: Rise) -> list[Change]:
    """A baseline has a holder's total alone, so any of its lines may be the one that grew."""
    most = rise.names[holder]
    lines = memory.lines.get(holder, ()) if most >= NEGLIGIBLE else ()
    return [replace(line, change_bytes=min(line.change_bytes, most)) for line in lines]


def _of_holders(memory: HostMemory) -> list[int]:
    return [size for name, size in memory.added.items() if name not in TOTALS and size > 0]


def _where(moment: str, rise: Rise) -> str:
    return f"{moment}: {max(rise.names, key=rise.names.__getitem__)}"


def _failure(case: Case, moment: str, rise: Rise, memory: HostMemory) -> Finding:
    headline = (
        f"{case.profile.name} holds {format_size(rise.size)} more host memory {moment} "
        f"(allowed {format_size(rise.allowed)})"
    )
    largest = sorted(rise.names.items(), key=lambda item: -item[1])
    evidence = []
    for name, size in largest[:_SHOWN]:
        evidence.append((format_change(size), f"{'in' if name in TOTALS else 'held by'} {name}"))
        lines = _lines(memory, name, rise)
        evidence += [("", f"  allocated at {each.line}") for each in lines[:_SHOWN]]
        if more := len(lines[_SHOWN:]):
            evidence.append(("", f"  and at {more} more; the JSON and HTML reports list them all"))
    if rest := [size for _, size in largest[_SHOWN:]]:
        evidence.append((format_change(sum(rest)), f"held by {len(rest)} more"))
    return Finding("fail", message(headline, evidence), rise.size, rise.allowed, True)
