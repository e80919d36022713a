"""What one owner holds."""

from collections import defaultdict
from dataclasses import dataclass, field

from pytest_memprofile._meters.accelerator.counters import Levels, Reading
from pytest_memprofile._meters.protocol import Block, Refused
from pytest_memprofile._meters.sites import Site


@dataclass
class OwnerUsage:
    """One owner's bytes on one device."""

    now: Levels = field(default_factory=Levels)
    listed: int = 0  # requested, at the last snapshot
    in_pools: int = 0  # reserved in private pools, at the last snapshot
    idle_in_pools: int = 0
    peak: int = 0  # requested, since it was last taken
    highest: int = 0  # requested, ever
    call_peak: int = 0  # requested, since a call began
    peak_allocated: int = 0  # these three since fragmentation was last taken
    peak_reserved: int = 0
    peak_idle_in_pools: int = 0
    peak_to_explain: int = 0  # requested, since its blocks were last taken
    peak_explained: int = 0
    peak_blocks: list[Block] = field(default_factory=list)
    largest_blocks: dict[Site, int] = field(default_factory=dict)  # since they were last taken

    def follow(self, before: Reading, after: Reading) -> None:
        """Take all that the allocator did between two readings as this owner's doing."""
        offsets = [own - whole for own, whole in zip(self.now, before.now, strict=True)]
        self._reach(Levels(*map(sum, zip(offsets, after.peak, strict=True))))
        self.set_levels(Levels(*map(sum, zip(offsets, after.now, strict=True))))

    def set_levels(self, levels: Levels) -> None:
        # Blocks cut from memory that someone else left in the cache count as reserved too.
        self.now = levels._replace(reserved=max(levels.reserved, levels.allocated))
        self._reach(self.now)

    def set_pools(self, reserved: int, idle: int) -> None:
        self.in_pools, self.idle_in_pools = reserved, idle
        self.peak_idle_in_pools = max(self.peak_idle_in_pools, idle)

    def _reach(self, levels: Levels) -> None:
        self.peak = max(self.peak, levels.requested)
        self.call_peak = max(self.call_peak, levels.requested)
        self.highest = max(self.highest, levels.requested)
        self.peak_to_explain = max(self.peak_to_explain, levels.requested)
        self.peak_allocated = max(self.peak_allocated, levels.allocated)
        self.peak_reserved = max(self.peak_reserved, levels.reserved, levels.allocated)

    def take_peak(self) -> int:
        peak, self.peak = self.peak, self.now.requested
        return peak

    def take_fragmentation(self) -> int:
        # A graph needs its whole pool at every replay, although little of it stays allocated.
        idle = max(self.peak_reserved - self.peak_allocated - self.peak_idle_in_pools, 0)
        self.peak_idle_in_pools = self.idle_in_pools
        self.peak_allocated, self.peak_reserved = self.now.allocated, self.now.reserved
        return idle

    def take_peak_blocks(self) -> list[Block]:
        """Nothing, if the peak came at a time that the history does not reach."""
        blocks = self.peak_blocks if self.peak_explained >= self.peak_to_explain else []
        self.peak_to_explain, self.peak_explained, self.peak_blocks = self.now.requested, 0, []
        return blocks


@dataclass(eq=False)
class Owner:
    on: defaultdict[int, OwnerUsage] = field(default_factory=lambda: defaultdict(OwnerUsage))
    trace_from: int | None = None
    refused: Refused | None = None  # the largest, since it was last taken
