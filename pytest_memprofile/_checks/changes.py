"""Explains the difference between a figure and its baseline, place by place."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from pytest_memprofile._checks.case import Case, Evidence
from pytest_memprofile._data.places import OTHER, PART_SEPARATOR, VIA, Change, Kind, Place, Sizes
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.sections import LARGEST_BLOCK, Sections, largest_unnamed, places_in
from pytest_memprofile._data.sizes import KiB, format_change, format_size

_RISES_SHOWN, _FALLS_SHOWN = 6, 3
_NEGLIGIBLE = 64 * KiB
_REST = "in smaller places, or with no line"


def changes_in(case: Case, figure: str) -> tuple[Change, ...]:
    """Empty unless both the run and its baseline have places."""
    now, stored = case.figures, case.baseline
    if stored is None or stored.places is None or now.places is None:
        return ()
    difference = getattr(now, figure) - getattr(stored, figure)
    before, after = places_in(stored.places, figure), places_in(now.places, figure)
    return changes_between(case, before, after, difference, case.profile.places or {})


def changes_between(
    case: Case, before: Sizes, after: Sizes, difference: int, places: Mapping[str, Place]
) -> tuple[Change, ...]:
    """Largest first, in the direction of the difference. They add up to it."""
    stored: Sections = (case.baseline.places if case.baseline else None) or {}
    largest = (case.figures.places or {}).get(LARGEST_BLOCK, {})
    before, old_names = _under_new_names(before, after)
    after = _without_those_in_other(before, after, largest_unnamed(stored))
    changes = []
    for name in before.keys() | after.keys():
        size = after.get(name, 0) - before.get(name, 0)
        if name != OTHER and abs(size) >= min(_NEGLIGIBLE, abs(difference) // 4 + 1):
            kind = _kind(old_names.get(name, name), size, name in after, stored, largest.get(name))
            changes.append(_change(name, kind, size, places.get(name), stored, largest.get(name)))
    sign = -1 if difference < 0 else 1
    changes.sort(key=lambda c: (sign * c.change_bytes < 0, -abs(c.change_bytes), c.name))
    shown = [change for change in changes if sign * change.change_bytes > 0][:_RISES_SHOWN]
    shown += [change for change in changes if sign * change.change_bytes < 0][:_FALLS_SHOWN]
    rest = difference - sum(change.change_bytes for change in shown)
    return (*shown, Change(_REST, "net", rest)) if rest else tuple(shown)


def _under_new_names(before: Sizes, after: Sizes) -> tuple[Sizes, dict[str, str]]:
    """Follow the places whose function was renamed or moved, or whose statement was edited."""
    gone = [name for name in sorted(before) if name not in after and name != OTHER]
    new = [name for name in sorted(after) if name not in before and name != OTHER]
    rules: tuple[Callable[[str, int], object], ...] = (
        lambda name, size: (_parts(name)[2], size),
        lambda name, size: (_parts(name)[:2], _parts(name)[2].partition(" = ")[0].split()[:1]),
        lambda name, size: (_parts(name)[0], _parts(name)[2]),
        lambda name, size: size,
    )
    renamed: dict[str, str] = {}
    for mark in rules:
        for old in (name for name in gone if name not in renamed):
            same = (name for name in new if mark(name, after[name]) == mark(old, before[old]))
            if match := next(same, None):
                renamed[old] = match
                new.remove(match)
    old_names = {name: old for old, name in renamed.items()}
    return {renamed.get(name, name): size for name, size in before.items()}, old_names


def _parts(name: str) -> list[str]:
    """The file, the function and the statement."""
    return [*name.partition(VIA)[0].split(PART_SEPARATOR, 2), "", ""][:3]


def _without_those_in_other(before: Sizes, after: Sizes, largest_unnamed: int) -> Sizes:
    """A small place that the baseline does not name may have been there all along."""
    limit = min(largest_unnamed, abs(before.get(OTHER, 0)))
    small = {n: s for n, s in after.items() if n not in before and n != OTHER and abs(s) <= limit}
    rise = sum(small.values()) + after.get(OTHER, 0) - before.get(OTHER, 0)
    # It is new if it alone accounts for what they all gained.
    matches = [name for name, size in small.items() if abs(size - rise) < _NEGLIGIBLE]
    if len(matches) == 1:
        del small[matches[0]]
    return {name: size for name, size in after.items() if name not in small}


def _kind(name: str, size: int, is_there: bool, stored: Sections, block: int | None) -> Kind:
    if size < 0:
        return "shrunk" if is_there else "gone"
    if block and block == stored.get(LARGEST_BLOCK, {}).get(name):
        return "alive for longer"
    return "grown" if any(name in sizes for sizes in stored.values()) else "new"


def _change(
    name: str, kind: Kind, size: int, place: Place | None, stored: Sections, block: int | None
) -> Change:
    if place is None:
        return Change(name, kind, size)
    line, details = place.line, []
    if place.tensor:
        details.append(f"{place.tensor}, held by {place.holder}" if place.holder else place.tensor)
    elif block:
        details.append(f"blocks of up to {format_size(block)}")
    if place.caller:
        helper = f"{VIA}{name.partition(VIA)[2]}"
        is_old_helper = any(n.endswith(helper) for sizes in stored.values() for n in sizes)
        if kind == "new" and is_old_helper:  # so it is the call that is new
            line = place.caller
            details.append(f"through {place.line}")
        else:
            details.append(f"called from {place.caller}")
    return Change(name, kind, size, line, "; ".join(details) or None)


def change_lines(changes: Sequence[Change], profile: Profile) -> Evidence:
    width = max((len(change.kind) for change in changes), default=0)
    for change in changes:
        where = change.line or change.name
        yield format_change(change.change_bytes), f"{change.kind:<{width}}  {where}"
        for detail in _details(change, profile):
            yield "", f"{'':<{width}}  {detail}"


def _details(change: Change, profile: Profile) -> Iterator[str]:
    if change.detail:
        yield change.detail
    if profile.kv_cache_tokens and profile.kv_cache_bytes and change.kind != "net":
        tokens = round(change.change_bytes * profile.kv_cache_tokens / profile.kv_cache_bytes)
        if tokens:
            yield f"{'costs' if tokens > 0 else 'frees'} the room of {abs(tokens):,} KV tokens"
