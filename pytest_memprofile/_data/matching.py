"""Matches a run's places with its baseline's, which may have other names and leaves some out."""

import re
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass

from pytest_memprofile._data.places import OTHER, PART_SEPARATOR, VIA, Sizes
from pytest_memprofile._data.sections import Sections, largest_unnamed
from pytest_memprofile._data.sizes import KiB

NEGLIGIBLE = 64 * KiB


@dataclass(frozen=True)
class Match:
    name: str
    old_name: str
    before: int
    after: int


def match(before: Sizes, after: Sizes, stored: Sections, present: Container[str]) -> list[Match]:
    """`stored` is the whole baseline, and `present` has every place of the run."""
    old_names = _old_numbers(before, after)
    before = _renamed(before, old_names)
    edited = _old_names(before, after, stored, present)
    before, old_names = _renamed(before, edited), old_names | edited
    unknown = _perhaps_in_other(before, after, largest_unnamed(stored))
    return [
        Match(name, old_names.get(name, name), before.get(name, 0), after.get(name, 0))
        for name in sorted((before.keys() | after.keys()) - unknown - {OTHER})
    ]


def unchanged_as_stored(now: Sections, stored: Sections) -> Sections:
    """Each section that has not changed is given as the baseline abridged it.

    Otherwise a place that the baseline names in only some of its sections would seem to grow.
    """

    def is_same(sizes: Sizes, old: Sizes) -> bool:
        differences = [sizes.get(name, 0) - size for name, size in old.items() if name != OTHER]
        differences.append(sum(sizes.values()) - sum(old.values()))
        return max(map(abs, differences)) < NEGLIGIBLE

    return now | {name: old for name, old in stored.items() if is_same(now.get(name, {}), old)}


def _renamed(sizes: Sizes, old_names: dict[str, str]) -> Sizes:
    kept = {name: size for name, size in sizes.items() if name not in old_names.values()}
    return kept | {name: sizes[old] for name, old in old_names.items() if old in sizes}


def _old_numbers(before: Sizes, after: Sizes) -> dict[str, str]:
    """Like statements are numbered in order, so one that is added or moved renumbers the others."""
    alike: dict[str, list[str]] = {}
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            alike.setdefault(re.sub(r" #\d+", "", name), []).append(name)
    old_names = {}
    for names in alike.values():
        were, are = (Counter(sizes[n] for n in names if n in sizes) for sizes in (before, after))
        if len(names) > 1 and (were <= are or are <= were):  # else their sizes changed
            unused = list(names)
            for name in names:
                if old := next((n for n in unused if before.get(n) == after.get(name, 0)), None):
                    old_names[name] = old
                    unused.remove(old)
            old_names.update(zip([n for n in names if n not in old_names], unused, strict=True))
    return old_names


def _old_names(
    before: Sizes, after: Sizes, stored: Sections, present: Container[str]
) -> dict[str, str]:
    """Of the places whose function was renamed or moved, or whose statement was edited."""
    gone = {n: _parts(n) for n in sorted(before) if n not in after and n != OTHER}
    new = {n: _parts(n) for n in sorted(after) if n not in before and n != OTHER}

    def was_edited(old: str, name: str) -> bool:
        return old not in present and not any(name in sizes for sizes in stored.values())

    rules: tuple[Callable[[str, str], bool], ...] = (
        lambda old, name: before[old] == after[name] and gone[old][2:] == new[name][2:],
        lambda old, name: gone[old][:3] == new[name][:3] and was_edited(old, name),
        lambda old, name: (
            (gone[old][0], gone[old][2:]) == (new[name][0], new[name][2:]) and was_edited(old, name)
        ),
        lambda old, name: before[old] == after[name],  # whatever they are, they explain nothing
    )
    old_names = {}
    for is_same in rules:
        for old in list(gone):
            if name := next((name for name in new if is_same(old, name)), None):
                old_names[name] = old
                del gone[old], new[name]
    return old_names


def _parts(name: str) -> tuple[str, str, str, str]:
    """The file, the function, what the statement assigns, and what it calls."""
    file, function, statement = [*name.partition(VIA)[0].split(PART_SEPARATOR, 2), "", ""][:3]
    target, _, called = statement.partition(" = " if " = " in statement else " ")
    return file, function, target, called


def _perhaps_in_other(before: Sizes, after: Sizes, largest_unnamed: int) -> set[str]:
    """A small place that the baseline does not name may have been there all along."""
    limit = min(largest_unnamed, abs(before.get(OTHER, 0)))
    small = {n: s for n, s in after.items() if n not in before and n != OTHER and abs(s) <= limit}
    rise = sum(small.values()) + after.get(OTHER, 0) - before.get(OTHER, 0)
    # It is new if it alone accounts for what they all gained.
    new = {name for name, size in small.items() if abs(size - rise) < NEGLIGIBLE}
    return small.keys() - new if len(new) == 1 else set(small)
