"""Follows tests, instances and stacks that a change has renamed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import TypeVar

from pytest_memprofile._data.profile import Profile, Stack
from pytest_memprofile._data.report import TestRecord

_Item = TypeVar("_Item")
_Distance = tuple[float, ...]


def former_tests(
    gone: Sequence[TestRecord], new: Sequence[TestRecord], old_files: Mapping[str, str]
) -> dict[str, TestRecord]:
    """By each new test's id, the test that it was. Two things about them must agree."""

    def distance(old: TestRecord, now: TestRecord) -> _Distance | None:
        (old_module, old_name), (module, name) = (_module_and_name(r.id) for r in (old, now))
        if not {p.device for p in old.instances} & {p.device for p in now.instances}:
            return None
        agreeing = (
            old_module == module
            or any(
                f"/{n}".endswith(f"/{module}") and f"/{o}".endswith(f"/{old_module}")
                for n, o in old_files.items()
            ),
            old_name == name,
            {p.key for p in old.instances} == {p.key for p in now.instances},
            _weights(old.instances) == _weights(now.instances),
        )
        likeness = SequenceMatcher(None, old.id, now.id).ratio()
        return (-sum(agreeing), -likeness) if sum(agreeing) >= 2 else None

    return {now.id: old for old, now in _nearest_pairs(gone, new, distance)}


def former_instances(before: Sequence[Profile], after: Sequence[Profile]) -> dict[str, str]:
    """By each new name, the name that it takes the place of within one test."""
    old, now = ({p.name: p for p in reversed(profiles)} for profiles in (before, after))

    def distance(was: Profile, profile: Profile) -> _Distance | None:
        likeness = SequenceMatcher(None, was.name, profile.name).ratio()
        apart = abs(was.weights_bytes - profile.weights_bytes)
        is_alike = was.device == profile.device and _kind(was) == _kind(profile)
        return (apart, -likeness) if is_alike else None

    gone, new = (
        [a[name] for name in sorted(a.keys() - b.keys())] for a, b in ((old, now), (now, old))
    )
    return {profile.name: was.name for was, profile in _nearest_pairs(gone, new, distance)}


def _kind(profile: Profile) -> str:
    return "instance" if profile.is_instance else profile.engine


def with_new_stack_paths(before: Profile, after: Profile) -> Profile:
    """A stack is another's if it has as many layers, and runs in the same phase."""

    def only_in(profile: Profile, other: Profile) -> list[Stack]:
        others = {(stack.phase, stack.path) for stack in other.stacks}
        return [stack for stack in profile.stacks if (stack.phase, stack.path) not in others]

    def distance(was: Stack, stack: Stack) -> _Distance | None:
        likeness = SequenceMatcher(None, was.path, stack.path).ratio()
        return (-likeness,) if (was.phase, was.layers) == (stack.phase, stack.layers) else None

    pairs = _nearest_pairs(only_in(before, after), only_in(after, before), distance)
    paths = {(was.phase, was.path): stack.path for was, stack in pairs}
    stacks = (replace(s, path=paths.get((s.phase, s.path), s.path)) for s in before.stacks)
    return replace(before, stacks=tuple(stacks))


def _nearest_pairs(
    gone: Sequence[_Item],
    new: Sequence[_Item],
    distance: Callable[[_Item, _Item], _Distance | None],
) -> list[tuple[_Item, _Item]]:
    scored = (
        (apart, i, j)
        for i, old in enumerate(gone)
        for j, now in enumerate(new)
        if (apart := distance(old, now)) is not None
    )
    pairs: dict[int, int] = {}
    for _, i, j in sorted(scored):
        if i not in pairs and j not in pairs.values():
            pairs[i] = j
    return [(gone[i], new[j]) for i, j in pairs.items()]


def _module_and_name(test_id: str) -> tuple[str, str]:
    """The function's name, without its class or its parameters."""
    module, _, test = test_id.partition("::")
    return module, test.partition("[")[0].rpartition("::")[2]


def _weights(profiles: Iterable[Profile]) -> list[int]:
    return sorted(profile.weights_bytes for profile in profiles)
