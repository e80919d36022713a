"""Explains the difference between a figure and its baseline, place by place."""

from collections.abc import Mapping
from dataclasses import replace

from pytest_memprofile._checks.case import Case
from pytest_memprofile._data.matching import NEGLIGIBLE, match, unchanged_as_stored
from pytest_memprofile._data.places import (
    OUTSIDE_TORCH,
    VIA,
    Change,
    Kind,
    Place,
    Sizes,
)
from pytest_memprofile._data.sections import LARGEST_BLOCK, Sections, places_in
from pytest_memprofile._data.sizes import format_size

_REST = "in places too small to name, or with no line"
_OUTSIDE_TORCH = "such as HCCL's or NCCL's buffers, of which each new process group has its own"
_WHY_NO_LINE = "allocations under 256 KiB have none; on CUDA and NPU, nor do those of late calls"


def changes_in(case: Case, figure: str) -> tuple[Change, ...]:
    """Empty unless both the run and its baseline have places."""
    now, stored = case.figures, case.baseline
    if stored is None or stored.places is None or now.places is None:
        return ()
    difference = getattr(now, figure) - getattr(stored, figure)
    sections = unchanged_as_stored(now.places, stored.places)
    before, after = places_in(stored.places, figure), places_in(sections, figure)
    return changes_between(case, before, after, difference, case.profile.places or {})


def changes_between(
    case: Case, before: Sizes, after: Sizes, difference: int, places: Mapping[str, Place]
) -> tuple[Change, ...]:
    """All of them, largest first, in the direction of the difference. They add up to it."""
    stored: Sections = (case.baseline.places if case.baseline else None) or {}
    largest = (case.figures.places or {}).get(LARGEST_BLOCK, {})
    changes = []
    for each in match(before, after, stored, places):
        size, block = each.after - each.before, largest.get(each.name)
        if abs(size) >= min(NEGLIGIBLE, abs(difference) // 4 + 1):
            kind = _kind(each.old_name, size, bool(each.after), stored, block)
            changes.append(_change(each.name, kind, size, places.get(each.name), stored, block))
    if any(change.kind == "now off peak" for change in changes):
        changes = [
            replace(change, kind="now at peak") if change.kind == "alive for longer" else change
            for change in changes
        ]
    # Bytes with no line may be those of a place that seems to have fallen.
    unnamed = difference - sum(change.change_bytes for change in changes)
    changes = [change for change in changes if not 0 < -change.change_bytes <= unnamed]
    sign = -1 if difference < 0 else 1
    changes.sort(key=lambda c: (sign * c.change_bytes < 0, -abs(c.change_bytes), c.name))
    rest = difference - sum(change.change_bytes for change in changes)
    why = _WHY_NO_LINE if 0 < difference < 2 * rest else None
    return (*changes, Change(_REST, "net", rest, detail=why)) if rest else tuple(changes)


def _kind(name: str, size: int, is_there: bool, stored: Sections, block: int | None) -> Kind:
    allocates_as_before = block and block == stored.get(LARGEST_BLOCK, {}).get(name)
    if size < 0:
        return "shrunk" if is_there else "now off peak" if allocates_as_before else "gone"
    if allocates_as_before:
        return "alive for longer"
    return "grown" if any(name in sizes for sizes in stored.values()) else "new"


def _change(
    name: str, kind: Kind, size: int, place: Place | None, stored: Sections, block: int | None
) -> Change:
    if place is None:
        return Change(name, kind, size, detail=_OUTSIDE_TORCH if name == OUTSIDE_TORCH else None)
    line, details = place.line, []
    if place.tensor:
        details.append(f"{place.tensor}, held by {place.holder}" if place.holder else place.tensor)
    elif block:
        details.append(f"blocks of up to {format_size(block)}")
    if place.caller:
        helper = f"{VIA}{name.partition(VIA)[2]}"
        is_old_helper = any(n.endswith(helper) for sizes in stored.values() for n in sizes)
        # The helper is not at fault for a new call, nor for how long its result is kept.
        if kind == "alive for longer" or (kind == "new" and is_old_helper):
            line = place.caller
            details.append(f"through {place.line}")
        else:
            details.append(f"called from {place.caller}")
    return Change(name, kind, size, line, "; ".join(details) or None)
