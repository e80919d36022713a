"""Reads patches.toml, which says of each patch why it is there and what it can change."""

import functools
from importlib import resources

import msgspec

from pytest_memprofile._patching import EVER_APPLIED


class PatchGroup(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    when: str
    module: str  # of this package, that declares them
    reason: str
    targets: tuple[str, ...]  # each as "module:name"
    can_change_allocation: bool = False


@functools.cache
def inventory() -> list[PatchGroup]:
    text = resources.files(__package__).joinpath("patches.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, list[PatchGroup]])["group"]


def applied_that_can_change_allocation() -> tuple[str, ...]:
    """Their groups' names, in this process so far."""
    return tuple(
        group.name
        for group in inventory()
        if group.can_change_allocation
        if any((group.module, target) in EVER_APPLIED for target in group.targets)
    )
