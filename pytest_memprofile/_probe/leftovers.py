"""What an owner leaves allocated when it is over."""

import gc
from collections.abc import Collection, Iterable

from pytest_memprofile._data.places import OTHER, Sizes
from pytest_memprofile._data.profile import Retained, Teardown
from pytest_memprofile._data.sections import added
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._meters.protocol import Account, Block
from pytest_memprofile._probe.containers import addresses_only_in
from pytest_memprofile._probe.holders import Roots
from pytest_memprofile._probe.retention import explain_blocks, find_near, group_blocks
from pytest_memprofile._probe.tracing import LARGE


def explain_left(left: int, blocks: Collection[Block], engines_caches: Roots) -> Teardown:
    if left <= MiB:
        return Teardown(left, group_blocks(blocks))
    addresses = addresses_only_in(engines_caches, [block.address for block in blocks])
    known = [block for block in blocks if block.address in addresses]
    return Teardown(
        left,
        explain_blocks([block for block in blocks if block.address not in addresses], {}),
        known_bytes=sum(block.size for block in known),
        known=explain_blocks(known, engines_caches),
    )


def by_holder(groups: Iterable[Retained], total: int) -> Sizes:
    named = added(*({g.name: g.total_bytes} for g in groups if g.total_bytes >= LARGE))
    return added(named, {OTHER: total - sum(named.values())})


def left_outside(holders: Roots, account: Account) -> Teardown:
    """Of an owner that is never closed: what is alive, and not in these holders."""
    blocks = account.blocks()
    if _size(blocks) > MiB:
        held = find_near(blocks, holders)
        blocks = [block for block in blocks if block.address not in held]
    if _size(blocks) > MiB:
        gc.collect()
        blocks = sorted(set(blocks) & set(account.blocks()), key=lambda block: block.serial)
    if (left := _size(blocks)) <= MiB:
        return Teardown(0)  # so little is not worth a search for its holder
    kept = explain_blocks(blocks, {})
    return Teardown(left, kept, places=by_holder(kept, left))


def _size(blocks: Collection[Block]) -> int:
    return sum(block.size for block in blocks)
