"""A peak as one bar for each place."""

from pytest_memprofile._data.matching import match, unchanged_as_stored
from pytest_memprofile._data.places import OTHER
from pytest_memprofile._data.profile import PhaseName, Profile
from pytest_memprofile._data.sections import Sections, whole_peak
from pytest_memprofile._data.sizes import MiB, format_change, format_size
from pytest_memprofile._reports.html.markup import Html, tag

_ROWS = 6


def place_bars(profile: Profile, phase: PhaseName, head: Sections, base: Sections | None) -> Html:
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
    longest = max((size for _, size in rows), default=1)

    def row(name: str, size: int) -> Html:
        place, rise = (profile.places or {}).get(name), min(rises.get(name, 0), size)
        change = tag("b", "risen", f"{format_change(rise)} ") if rise else None
        parts = (
            tag("i", kind, style=f"width:{100 * part / longest:.2f}%")
            for kind, part in (("stays", size - rise), ("grown", rise))
            if part
        )
        return tag(
            "li",
            "",
            tag("code", "", str(place.line) if place else name, title=name),
            tag("span", "", change, format_size(size) if size > rise else None),
            tag("div", "held", parts),
        )

    return tag("ul", "places", (row(name, size) for name, size in rows))
