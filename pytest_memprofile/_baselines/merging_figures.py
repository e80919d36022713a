"""Merges the figures of one entry. Most are sums of places, so they follow the merged places."""

from dataclasses import fields, replace
from typing import Any

from pytest_memprofile._baselines.merging_cache import Cache, merge_cache
from pytest_memprofile._baselines.merging_places import merge_places
from pytest_memprofile._baselines.three_way import NOISE, Unknowable, pick, summed
from pytest_memprofile._data.figures import HELD_AS_SUMS, MEAN, TABLES, Figures
from pytest_memprofile._data.sections import (
    Sections,
    abridged,
    growth_of,
    held_after,
    places_in,
    whole_peak,
)

_SUMS_OF_PLACES = (
    "weights_bytes",
    "startup_peak_bytes",
    "requests_peak_bytes",
    "load_overshoot_bytes",
    "buffers_bytes",
    "startup_activation_bytes",
    "sampler_warm_up_bytes",
    "requests_activation_bytes",
    "requests_kept_bytes",
)
_PEAK_FIGURES = {
    "load": "load_overshoot_bytes",
    "profile_run": "startup_activation_bytes",
    "sampler_warm_up": "sampler_warm_up_bytes",
    "requests": "requests_activation_bytes",
}
_SETTINGS = ("dtype", "max_")  # how the context's keys that scale other changes begin

Versions = tuple[Figures, Figures, Figures]  # the base, ours and theirs


def merge_figures(base: Figures | None, ours: Figures, theirs: Figures) -> Figures:
    """Raises `Unknowable` rather than guess."""
    if _same(ours, theirs):
        return _with_context(ours, base, ours, theirs)
    if base is None:
        raise Unknowable("both sides added it, with different figures or places")
    if _same(base, ours) or _same(base, theirs):
        return _with_context(theirs if _same(base, ours) else ours, base, ours, theirs)
    if not base.budget_bytes == ours.budget_bytes == theirs.budget_bytes:
        raise Unknowable("the budget changed, and both sides changed the figures")
    if base.places is None or ours.places is None or theirs.places is None:
        raise Unknowable("both sides changed it, and one version has no places to tell how")
    versions = base, ours, theirs
    for key in sorted(ours.context.keys() | theirs.context.keys()):
        if key.startswith(_SETTINGS) and ours.context.get(key) != theirs.context.get(key):
            raise Unknowable(f"the sides were recorded with different values of {key}")
    return _with_context(_summed(versions), *versions)


def _same(one: Figures, other: Figures) -> bool:
    return replace(one, context=other.context) == other and one.places == other.places


def _with_context(figures: Figures, base: Figures | None, *sides: Figures) -> Figures:
    context = {}
    for key in sides[0].context.keys() | sides[1].context.keys():
        values, old = {side.context.get(key) for side in sides}, base and base.context.get(key)
        # It is only shown, so either change will do. By length first, as for a number.
        if changed := [value for value in values - {old} or values if value is not None]:
            context[key] = max(changed, key=lambda value: (len(value), value))
    return replace(figures, context=context)


def _summed(versions: Versions) -> Figures:
    base, ours, theirs = versions
    sections = [version.places or {} for version in versions]
    steady = {
        phase
        for phase, name in _PEAK_FIGURES.items()
        if getattr(base, name) is not None
        if getattr(base, name) in (getattr(ours, name), getattr(theirs, name))
    }
    places = merge_places(sections[0], sections[1], sections[2], steady)
    merged: dict[str, Any] = {
        name: _figure(name, versions, sections, places) for name in _SUMS_OF_PLACES
    }
    caches = (
        Cache(version.kv_cache_bytes, version.kv_cache_tokens, _profiled(own))
        for version, own in zip(versions, sections, strict=True)
    )
    cache = merge_cache(*caches, peak=_profiled(places), budget=base.budget_bytes or 0)
    merged |= {
        "kv_cache_bytes": cache.size,
        "kv_cache_tokens": cache.tokens,
        "sleep_left_bytes": _sleep_left(versions, sections, places),
        "growth_bytes_per_layer": _growth(versions, sections, places),
        "places": abridged(places),
        **{
            name: _key_by_key(name, versions)
            for name in ("limits", "calls", *TABLES)
            if name not in HELD_AS_SUMS
        },
        "context": {},
    }
    for name in (field.name for field in fields(Figures) if field.name not in merged):
        merged[name] = pick(getattr(base, name), getattr(ours, name), getattr(theirs, name), name)
    return Figures(**merged)


def _key_by_key(field: str, versions: Versions) -> Any:
    """Two changes to one peak need not add up, so each may have changed on one side only."""
    base, ours, theirs = (getattr(version, field) for version in versions)
    if base is None or ours is None or theirs is None:
        return pick(base, ours, theirs, field)
    merged = {
        name: pick(base.get(name), ours.get(name), theirs.get(name), name)
        for name in sorted(ours.keys() | theirs.keys())
    }
    return {name: sizes for name, sizes in merged.items() if sizes is not None}


def _total(sections: Sections, figure: str) -> int:
    return sum(places_in(sections, figure).values())


def _profiled(sections: Sections) -> int:
    return sum(whole_peak(sections, "profile_run").values())


def _figure(
    name: str, versions: Versions, sections: list[Sections], places: Sections
) -> int | None:
    base, ours, theirs = values = [getattr(version, name) for version in versions]
    if (base is not None and None in values) or ours is theirs is None:
        dropped: int | None = pick(base, ours, theirs, name)
        return dropped
    # A figure differs from its places where it was edited, or kept within a wide tolerance.
    gaps = [0 if v is None else v - _total(s, name) for v, s in zip(values, sections, strict=True)]
    size = _total(places, name) + summed(*(gap if abs(gap) > NOISE else 0 for gap in gaps))
    if base is not None and base == ours == theirs and abs(size - base) <= NOISE // 2:
        size = base  # noise makes no diff
    return size


def _sleep_left(versions: Versions, sections: list[Sections], places: Sections) -> int | None:
    """It has no places of its own, so what stays allocated tells whether a change is shared."""
    base, ours, theirs = (version.sleep_left_bytes for version in versions)
    if base is not None and ours is not None and theirs is not None and base not in (ours, theirs):
        old, mine, yours, now = (
            sum(held_after(s, "requests").values()) for s in (*sections, places)
        )
        if old not in (mine, yours) and now == mine + yours - old:
            return ours + theirs - base
    return pick(base, ours, theirs, "sleep_left_bytes")


def _growth(
    versions: Versions, sections: list[Sections], places: Sections
) -> dict[str, dict[str, int]]:
    stacks = {
        (phase, path.removesuffix(MEAN))
        for version in versions
        for phase, paths in version.growth_bytes_per_layer.items()
        for path in paths
    }
    merged: dict[str, dict[str, int]] = {}
    for phase, path in sorted(stacks):
        section = growth_of(path, phase)
        old, mine, yours, now = (sum(s.get(section, {}).values()) for s in (*sections, places))
        are_apart = old not in (mine, yours) and now == mine + yours - old
        for name, read in ((path, Figures.growth), (path + MEAN, Figures.mean_growth)):
            base, ours, theirs = (read(version, phase, path) for version in versions)
            if are_apart and base is not None and ours is not None and theirs is not None:
                size: int | None = ours + theirs - base
            else:
                size = pick(base, ours, theirs, f"the {section}")
            if size is not None and size != merged.get(phase, {}).get(path):
                merged.setdefault(phase, {})[name] = size
    return merged
