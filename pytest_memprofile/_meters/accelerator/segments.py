"""Who owns the allocator's segments on one device, and so the idle memory in them."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from pytest_memprofile._meters.accelerator.owners import Owner

Totals = Counter[Owner | None]


@dataclass
class Reserved:
    total: Totals = field(default_factory=Totals)
    in_pools: Totals = field(default_factory=Totals)
    idle_in_pools: Totals = field(default_factory=Totals)


class Segments:
    def __init__(self) -> None:
        self._owners: dict[int, Owner | None] = {}  # by address

    def update(
        self,
        segments: Iterable[dict[str, Any]],
        owner_of: Callable[[int], Owner | None],
        maker: Owner | None,
    ) -> Reserved:
        """A live block counts for its owner, and the rest of a segment for the segment's.

        That is the owner it had, until only others' blocks keep it from being given back. A new
        segment that is already empty is `maker`'s.
        """
        reserved, before, self._owners = Reserved(), self._owners, {}
        for segment in segments:
            live = Totals()
            for block in segment["blocks"]:
                if block["state"] != "inactive":
                    live[owner_of(block["address"])] += block["size"]
            owner = before.get(segment["address"], maker)
            if live and owner not in live:
                owner = max(live, key=live.__getitem__)
            self._owners[segment["address"]] = owner
            idle = segment["total_size"] - live.total()
            live[owner] += idle
            reserved.total.update(live)
            if any(segment["segment_pool_id"]):
                reserved.in_pools.update(live)
                reserved.idle_in_pools[owner] += idle
        return reserved
