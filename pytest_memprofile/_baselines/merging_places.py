"""Merges an entry's places, which tell two changes from one change that both sides have."""

from pytest_memprofile._baselines.three_way import NOISE, Unknowable, summed
from pytest_memprofile._data.matching import NEGLIGIBLE
from pytest_memprofile._data.places import ADOPTED, OTHER, Sizes
from pytest_memprofile._data.sections import (
    BESIDE_TENSORS,
    IN_ORDER,
    LARGEST_BLOCK,
    Sections,
    added,
    highest_in_start_up,
    kept_by,
    largest_unnamed,
    peak_of,
)

_UNNAMED = (OTHER, ADOPTED)  # many statements' bytes as one
_PEAKS = {peak_of(phase): phase for phase in IN_ORDER}
_ALWAYS_JUDGED = ("load", "profile_run", "requests")


def merge_places(base: Sections, ours: Sections, theirs: Sections, steady: set[str]) -> Sections:
    """`steady` has the phases whose peak at most one side recorded as moved."""
    versions = base, ours, theirs
    merged: Sections = {}
    doubts: dict[str, str] = {}
    for section in sorted(base.keys() | ours.keys() | theirs.keys()):
        merged[section], doubt = _merge_section(section, *versions)
        if doubt:
            doubts[section] = doubt
    judged = {*_ALWAYS_JUDGED, *map(highest_in_start_up, (*versions, merged))} - steady
    for section, doubt in doubts.items():
        if section not in _PEAKS or _PEAKS[section] in judged:
            raise Unknowable(doubt)
    return {section: sizes for section, sizes in merged.items() if sizes}


def _merge_section(
    section: str, base: Sections, ours: Sections, theirs: Sections
) -> tuple[Sizes, str | None]:
    """The places, and the reason if they are only a guess."""
    old, *sides = (version.get(section, {}) for version in (base, ours, theirs))
    if section == LARGEST_BLOCK:
        return _largest_blocks(old, *sides), None
    phase = _PEAKS.get(section)
    mine, yours = (_change(section, base, side) for side in (ours, theirs))
    kept = [_change(kept_by(phase), base, side) for side in (ours, theirs)] if phase else []
    if phase and phase not in _ALWAYS_JUDGED and any(s.keys() <= {OTHER} for s in (old, *sides)):
        # Such a peak names its places only while it is the highest, so only totals compare.
        old, mine, yours = (added({OTHER: sum(s.values())}) for s in (old, mine, yours))
        if kept[0] != kept[1] and all(map(_is_as_large, (mine, yours), kept)):
            return added(old, mine, yours, less=[{OTHER: sum(_shared(*kept).values())}]), None
    merged = added(old, mine, yours, less=[_shared(mine, yours)])
    if section == BESIDE_TENSORS:
        return merged, None  # it differs from run to run
    if phase and all(abs(sum(change.values())) >= NEGLIGIBLE for change in (mine, yours)):
        if phase == "load" and not all(sides) and max(sum(s.values()) for s in (mine, yours)) < 0:
            return {}, None  # one side left no overshoot, and the other only lowered it
        # Two temporaries add up only if they are alive at once, which no baseline says.
        differences = added(_temporary(mine, kept[0]), less=[_temporary(yours, kept[1])])
        if any(abs(size) >= NEGLIGIBLE for size in differences.values()):
            return merged, f'both sides moved the "{section}" differently'
    if phase == "load" and sum(merged.values()) < 0:  # what is kept has outgrown the peak
        merged = {}
    if _may_hide(section, ours, mine, yours) or _may_hide(section, theirs, yours, mine):
        return merged, _one_or_two(section)
    return merged, _clash(section, old, mine, yours)


def _change(section: str, base: Sections, side: Sections) -> Sizes:
    """What the side changed. A small place that only went into `other`, or out, is no change."""
    before, after = base.get(section, {}), side.get(section, {})
    change = added(after, less=[before])
    for here, there in ((before, side), (after, base)):
        limit = largest_unnamed(there)
        for name in sorted(here.keys() - there.get(section, {}).keys() - {OTHER}):
            size, rest = change.get(name, 0), change.get(OTHER, 0)
            offsets = rest and abs(rest + size) <= abs(rest) - abs(size) + NEGLIGIBLE
            if offsets and abs(size) <= limit:
                change = added(change, {OTHER: size, name: -size})
    return change


def _shared(mine: Sizes, yours: Sizes) -> Sizes:
    return {name: size for name, size in mine.items() if yours.get(name) == size}


def _is_as_large(one: Sizes, other: Sizes) -> bool:
    return abs(sum(one.values()) - sum(other.values())) < NEGLIGIBLE


def _temporary(at_peak: Sizes, kept: Sizes) -> Sizes:
    """The change at a peak, less what stays. Loading's peak has that with the other sign."""
    return {
        name: size
        for name, size in at_peak.items()
        if abs(abs(size) - abs(kept.get(name, 0))) >= NEGLIGIBLE
    }


def _may_hide(section: str, side: Sections, own: Sizes, opposite: Sizes) -> bool:
    """Whether the side's change to `other` may be, in part, one that the opposite side has too."""
    rest = own.get(OTHER, 0)
    if abs(rest) <= NOISE or all(sizes.keys() <= {OTHER} for sizes in side.values()):
        return False  # an entry with no place at all could otherwise never merge
    limit, named = largest_unnamed(side), side.get(section, {})
    alike = (
        abs(size)
        for name, size in opposite.items()
        if name == OTHER or (name not in named and name not in own and abs(size) <= limit)
    )
    return sum(alike) > NOISE


def _one_or_two(section: str) -> str:
    return f'both sides changed "{section}", and no place says whether that is one change or two'


def _clash(section: str, old: Sizes, mine: Sizes, yours: Sizes) -> str | None:
    for name in sorted(mine.keys() & yours.keys()):
        changes = mine[name], yours[name]
        if name in _UNNAMED:
            if changes[0] == changes[1] and abs(changes[0]) > NOISE:
                return _one_or_two(section)
        elif changes[0] != changes[1] and min(map(abs, changes)) >= NEGLIGIBLE:
            if -old.get(name, 0) in changes:
                return f'one side removed "{name}" and the other changed it'
            # One statement's changes may add up, multiply or replace each other.
            return f'both sides changed "{name}" differently'
    return None


def _largest_blocks(base: Sizes, ours: Sizes, theirs: Sizes) -> Sizes:
    blocks = {}
    for name in ours.keys() | theirs.keys():
        old, mine, yours = (sizes.get(name, 0) for sizes in (base, ours, theirs))
        blocks[name] = summed(old, mine, yours) if old in (mine, yours) else max(mine, yours)
    return added(blocks)
