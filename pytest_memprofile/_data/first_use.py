"""A process-wide cache is filled by whichever test comes first, so any test may pay for it.

It is known by its place and its holder: some entry has it among what outlives its owner.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from pytest_memprofile._data.figures import ANY_PEAK, Figures, figures_of
from pytest_memprofile._data.places import HELD_BY, OTHER, Sizes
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
    own, rises, filling = entry.left or {}, _rises(entry, profile), 0
    paid: Sizes = {}
    for other in others:
        for name, size in (other.left or {}).items():
            if (cache := _same_cache(name, size, rises, is_over=bool(profile.teardown))) is None:
                continue
            if (share := min(rises[cache], size - own.get(name, 0))) > 0:
                paid[cache] = max(paid.get(cache, 0), share)
                if not (profile.is_instance or other.weights_bytes):  # it took more than it kept
                    filling = max([filling, *(sum(p.values()) for p in other.calls.values())])
    return replace(
        entry,
        left=None if entry.left is None else added(own, paid),
        explained=added(entry.explained, {ANY_PEAK: sum(paid.values()), "calls": filling}),
    )


def _rises(entry: Figures, profile: Profile) -> Sizes:
    """In what it leaves. Of an instance that lives on, in all that it has held."""
    if profile.teardown:
        return added(profile.teardown.places, less=[entry.left or {}])
    return added(_ever_held(figures_of(profile)), less=[_ever_held(entry)])


def _same_cache(name: str, size: int, rises: Sizes, *, is_over: bool) -> str | None:
    """The path to a holder may differ with what has been imported, so a like size will do too."""
    place = name.partition(HELD_BY)[0]
    if name == OTHER:
        return None
    if not is_over:
        return place if place in rises else None
    alike = (n for n, rise in rises.items() if rise == size and n.partition(HELD_BY)[0] == place)
    return name if name in rises else next(alike, None)


def _ever_held(figures: Figures) -> Sizes:
    sections = figures.places or {}
    views = whole_peak(sections, "requests"), held_after(sections, "requests")
    return {name: max(view.get(name, 0) for view in views) for view in views for name in view}
