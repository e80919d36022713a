"""Merges two sides' entries against those of their common ancestor."""

from dataclasses import dataclass, field, replace

from pytest_memprofile._baselines.file_format import Entries, Key
from pytest_memprofile._baselines.merging_figures import merge_figures
from pytest_memprofile._baselines.three_way import Unknowable, pick
from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.figures import Figures


@dataclass
class Merged:
    """The file as it is if that side of every conflict is kept. With no conflict they are equal."""

    ours: Entries = field(default_factory=dict)
    theirs: Entries = field(default_factory=dict)
    conflicts: dict[Key, str] = field(default_factory=dict)  # with the reason


def merge_entries(base: Entries, ours: Entries, theirs: Entries) -> Merged:
    merged = Merged()
    for key in sorted(ours.keys() | theirs.keys()):
        mine, yours, reasons = _merge_entry(base.get(key), ours.get(key), theirs.get(key))
        if mine:
            merged.ours[key] = mine
        if yours:
            merged.theirs[key] = yours
        if reasons:
            merged.conflicts[key] = ", and ".join(reasons)
    return merged


def _merge_entry(
    base: Figures | None, ours: Figures | None, theirs: Figures | None
) -> tuple[Figures | None, Figures | None, list[str]]:
    if ours is None or theirs is None:
        left = ours or theirs
        if base is None:
            return left, left, []
        if left == base:
            return None, None, []
        return ours, theirs, ["one side removed it and the other changed it"]
    # Faults and figures merge apart, so that a conflict in one costs nothing of the other.
    our_faults, their_faults, reasons = _merge_faults(
        base.known_faults if base else (), ours.known_faults, theirs.known_faults
    )
    base = replace(base, known_faults=()) if base else None
    ours, theirs = replace(ours, known_faults=()), replace(theirs, known_faults=())
    try:
        ours = theirs = merge_figures(base, ours, theirs)
    except Unknowable as error:
        reasons.append(str(error))
    return (
        replace(ours, known_faults=our_faults),
        replace(theirs, known_faults=their_faults),
        reasons,
    )


def _merge_faults(
    *versions: tuple[Fault, ...],
) -> tuple[tuple[Fault, ...], tuple[Fault, ...], list[str]]:
    base, ours, theirs = ({f.identity: f for f in faults} for faults in versions)
    sides, reasons = [], []
    for name in sorted(ours.keys() | theirs.keys()):
        mine, yours = ours.get(name), theirs.get(name)
        try:
            mine = yours = pick(base.get(name), mine, yours, f"the known {name[0]} fault")
        except Unknowable as error:
            reasons.append(f"{error} ({name[1]})" if name[1] else str(error))
        sides.append((mine, yours))
    return tuple(f for f, _ in sides if f), tuple(f for _, f in sides if f), reasons
