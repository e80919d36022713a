"""What follows from all the owners of one test together."""

from collections.abc import Sequence
from dataclasses import replace

from pytest_memprofile._data.places import Sizes
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.sizes import MiB

WORTH_AN_ENTRY = MiB  # an owner that is no instance, and has no entry, is held to nothing
OFF_DEVICE = "nothing was measured: the module is on"  # begins such an error


def beside_child(parent: Profile, child: Profile) -> Profile:
    """An instance may keep its model on the device in a child."""
    errors = tuple(error for error in parent.errors if not error.startswith(OFF_DEVICE))
    return replace(parent, errors=errors) if child.peak_bytes else parent


def child_of(parent: Profile, children: Sequence[Profile]) -> Profile:
    """The largest stands for all, since which of a pool's workers gets a job is chance."""
    return replace(
        max(children, key=lambda child: child.peak_bytes),
        name=f"{parent.name}'s child process",
        teardown=None,
        device=parent.device,
        device_info=parent.device_info,
        refusals=tuple(refusal for child in children for refusal in child.refusals or ()),
    )


def holds_anything(profile: Profile) -> bool:
    return profile.peak_bytes >= WORTH_AN_ENTRY or bool(profile.refusals or profile.errors)


def with_neighbours(profile: Profile, owners: Sequence[Profile]) -> Profile:
    """What was on the device before the test is left out, so that no earlier test moves it."""
    beside = {p.key: _most_taken(p) for p in owners if p.name != profile.name and holds_anything(p)}
    looks = [p.least_others_bytes for p in owners if p.least_others_bytes is not None]
    context = _context_in_use(owners)
    strangers = max(min(looks, default=0) - context, 0)
    headroom: Sizes = {}
    for each in profile.occupancy if beside else ():
        others = min(each.others_bytes - strangers, sum(beside.values()) + context)
        if others >= WORTH_AN_ENTRY + context:
            headroom[each.phase] = max(profile.device_info.total_bytes - each.own_bytes - others, 0)
    return replace(profile, beside=beside, headroom=headroom)


def _most_taken(profile: Profile) -> int:
    return profile.peak_bytes + (profile.fragmentation_bytes or 0)


def _context_in_use(owners: Sequence[Profile]) -> int:
    """pytest's process opens the device once, so each test that uses it there has that cost."""
    is_used = any(p.shares_process and holds_anything(p) for p in owners)
    return sum(p.driver_bytes for p in owners if p.engine == "test" and is_used)
