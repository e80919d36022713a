"""A peak as one bar for each place."""

from typing import NamedTuple

from pytest_memprofile._data.matching import match, unchanged_as_stored
from pytest_memprofile._data.places import OTHER
from pytest_memprofile._data.profile import PhaseName, Profile
from pytest_memprofile._data.sections import Sections, whole_peak
from pytest_memprofile._data.sizes import MiB

_ROWS = 6


class _Row(NamedTuple):
    name: str
    where: str
    size: int
    rise: int


class PlaceBars(NamedTuple):
    rows: list[_Row]
    macro: str = "places"


def place_bars(
    profile: Profile, phase: PhaseName, head: Sections, base: Sections | None
) -> PlaceBars:
    """The places that rose are listed however small they are, and then the largest."""
    sizes = whole_peak(head, phase)
    rises = {}
    if base is not None:
        after = whole_peak(unchanged_as_stored(head, base), phase)
        matches = match(whole_peak(base, phase), after, base, profile.places or {})
        rises = {m.name: m.after - m.before for m in matches if m.after - m.before >= MiB}
    named = (name for name, size in sizes.items() if name != OTHER and size > 0)
    shown = sorted(named, key=lambda name: (-rises.get(name, 0), -sizes[name], name))[:_ROWS]
    rows = [(name, sizes[name]) for name in shown]
    if (rest := sum(sizes.values()) - sum(size for _, size in rows)) > 0:
        rows.append((OTHER, rest))
    known = profile.places or {}

    def row(name: str, size: int) -> _Row:
        where = str(known[name].line) if name in known else name
        return _Row(name, where, size, min(rises.get(name, 0), size))

    return PlaceBars([row(*each) for each in rows])
