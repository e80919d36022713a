"""A process-wide cache is filled by whichever test comes first, so any test may pay for it.

It is known by its place: some entry has it among what outlives an instance or a test.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from pytest_memprofile._data.figures import ANY_PEAK, Figures, figures_of
from pytest_memprofile._data.places import OTHER, Sizes
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.sections import added, held_after, whole_peak
from pytest_memprofile._data.upgrade import upgraded


def as_held(
    entries: Mapping[str, Figures],
    profiles: Sequence[Profile],
    leaving_memory: Callable[[str], Iterable[Figures]],
) -> dict[str, Figures]:
    """What these profiles are held to, by key. The function gives such entries of a device."""
    held = upgraded(entries, profiles)
    for profile in profiles:
        if profile.shares_process and (entry := held.get(profile.key)):
            held[profile.key] = _with_first_use(entry, profile, leaving_memory(profile.device))
    return held


def _with_first_use(entry: Figures, profile: Profile, others: Iterable[Figures]) -> Figures:
    """With room for the caches that this run filled and the entry's own run did not."""
    now, before, own = _by_place(figures_of(profile)), _by_place(entry), entry.left or {}
    paid: Sizes = {}
    filling = 0
    for other in others:
        for name, size in (other.left or {}).items():
            rise = min(now.get(name, 0) - before.get(name, 0), size - own.get(name, 0))
            if name != OTHER and rise > 0:
                paid[name] = max(paid.get(name, 0), rise)
                if not (profile.is_instance or other.weights_bytes):
                    filling = max(filling, *(sum(p.values()) for p in other.calls.values()), 0)
    if not paid:
        return entry
    return replace(
        entry,
        left=None if entry.left is None else added(own, paid),
        explained=added(entry.explained, {ANY_PEAK: sum(paid.values()), "calls": filling}),
    )


def _by_place(figures: Figures) -> Sizes:
    sections = figures.places or {}
    views = (whole_peak(sections, "requests"), held_after(sections, "requests"), figures.left or {})
    return {name: max(view.get(name, 0) for view in views) for view in views for name in view}
