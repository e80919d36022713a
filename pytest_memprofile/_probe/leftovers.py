"""What an owner leaves allocated when it is over."""

import gc
from collections.abc import Collection, Iterable
from dataclasses import replace

from pytest_memprofile._data.places import OTHER, OUTSIDE_TORCH, Sizes
from pytest_memprofile._data.profile import Retained, Teardown
from pytest_memprofile._data.sections import added
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._meters.protocol import Account, Block
from pytest_memprofile._probe.containers import addresses_only_in
from pytest_memprofile._probe.holders import Roots
from pytest_memprofile._probe.retention import explain_blocks, find_near, group_blocks, held_only_by
from pytest_memprofile._probe.tracing import LARGE
from pytest_memprofile._processes import link


def left_after_close(
    account: Account,
    engines_caches: Roots,
    made_by_workload: set[Block],
    *,
    last_of_start_up: int,
    shares_process: bool,
) -> Teardown:
    live = account.blocks()
    blocks = [block for block in live if block not in made_by_workload]
    usage, later = account.usage(), made_by_workload.intersection(live)
    left = usage.requested - _size(later)
    if left > MiB:  # results that a fixture has collected are not the instance's
        results = [block for block in blocks if block.serial > last_of_start_up]
        the_tests = held_only_by(link.test_objects(), results, {})
        left -= _size(the_tests)
        blocks = [block for block in blocks if block not in the_tests]
    closed = _explain(left, blocks, engines_caches)
    # What the workload made first, another engine's test may make first.
    more = _explain(_size(later), later, engines_caches)
    places = _by_holder((*closed.kept, *closed.known, *more.kept, *more.known), left + _size(later))
    outside = usage.outside_torch if shares_process else 0
    return replace(closed, places=added(places, {OUTSIDE_TORCH: outside}))


def _explain(left: int, blocks: Collection[Block], engines_caches: Roots) -> Teardown:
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


def _by_holder(groups: Iterable[Retained], total: int) -> Sizes:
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
    return Teardown(left, kept, places=_by_holder(kept, left))


def _size(blocks: Collection[Block]) -> int:
    return sum(block.size for block in blocks)
