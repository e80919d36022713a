"""Splits the allocator's statistics, which are the whole process's, between owners.

Time is a row of turns, in each of which one owner runs, and of gaps, in which none does. What the
statistics do in a turn is put down to its owner, which is cheap. That is wrong only where a block
of someone else's was freed, and a snapshot puts it right by address. A default owner has the gaps.
"""

import threading
from collections.abc import Callable, Collection

from pytest_memprofile._collector import collector_paused
from pytest_memprofile._meters.accelerator.addresses import Addresses, Gap
from pytest_memprofile._meters.accelerator.allocator import Allocator
from pytest_memprofile._meters.accelerator.counters import Reading
from pytest_memprofile._meters.accelerator.history import History
from pytest_memprofile._meters.accelerator.owners import Owner
from pytest_memprofile._meters.accelerator.peaks import SharedPeaks
from pytest_memprofile._meters.protocol import Block, Refused
from pytest_memprofile._meters.sites import site_of_caller

# An owner that has had this many turns in a row, with nothing allocated in the gaps, is steady:
# its turns end without a snapshot. Each time that proves wrong, it has to wait longer.
STEADY_AFTER_TURNS = 8
# What is freed between a steady owner's turns is taken for its own outputs. A snapshot checks the
# first such gap, and each check that agrees makes the wait for the next this many times longer.
_CHECKS_GROW_BY = 4


class Attribution:
    """Call everything with the lock held."""

    def __init__(
        self, allocator: Allocator, lock: threading.RLock, note: Callable[[str], None]
    ) -> None:
        self.peaks = SharedPeaks(
            allocator, lock, before_reset=self.read, before_use=self._catch_start
        )
        self.running: Owner | None = None
        self.default: Owner | None = None
        self.initialiser: Owner | None = None  # in whose turn the runtime started
        self.readings: list[Reading] = []  # by device; empty until the runtime has started
        self.snapshots = 0  # the serial of a block is the number of the first that had it
        self._allocator = allocator
        self._note = note
        self.history = History(allocator)
        self._tracing: set[Owner] = set()
        self._is_recording = False
        self._addresses: list[Addresses] = []
        self._latest: Owner | None = None
        self._thread = 0  # that began the turn
        self._turns_in_a_row, self._patience = 0, STEADY_AFTER_TURNS
        self._assumed_gaps, self._check_at = 0, 1
        self.workspaces = 0  # bytes that are nobody's, and that nobody frees
        # Since the last snapshot:
        self._assumed = False
        self._ran: Owner | None = None
        self._allocated_on: set[int] = set()
        self._gaps: dict[int, Gap] = {}

    def new_owner(self) -> Owner:
        # How earlier instances behaved says nothing of this one.
        self._patience = STEADY_AFTER_TURNS
        return Owner()

    @property
    def steady(self) -> bool:
        return self._turns_in_a_row >= self._patience

    def switch(self, owner: Owner | None) -> None:
        self._thread = threading.get_ident()
        self.read()
        if owner is not None:
            if owner is self._latest:
                self._turns_in_a_row += 1
            else:
                self._latest = owner
                self._start_counting_again()
        if self._assumed_gaps >= self._check_at:
            self._check_at *= _CHECKS_GROW_BY
            self._reconcile()
        if self._gaps or not self.steady:
            self._reconcile()
        self.running = owner
        if self.readings and self._is_recording != self._wants_history():
            self._restart_history()

    def set_default(self, owner: Owner | None) -> Owner | None:
        """Returns the one that had the gaps until now."""
        self.list_blocks()
        earlier, self.default = self.default, owner
        self._start_counting_again()
        return earlier

    def give_up(self, owner: Owner, addresses: Collection[int]) -> None:
        self.list_blocks()
        for of_device in self._addresses:
            of_device.give_up(owner, addresses)

    def read(self) -> None:
        """Bring the running owner up to date with the statistics."""
        if not self._allocator.is_initialised():
            return
        if not self.readings:
            self._start()
        # Only the owner's thread may reset, or it could reach its peak between our read and reset.
        reset = self.running is None or self._thread == threading.get_ident()
        for index, before in enumerate(self.readings):
            after = self.readings[index] = self.peaks.read(index, reset=reset)
            allocated = after.allocations_ever != before.allocations_ever
            if allocated or after.now != before.now or after.peak != after.now:
                self._account_for(index, before, after)

    def refresh(self, owner: Owner, tolerance: int) -> None:
        """Make the owner's totals right to within the tolerance, by snapshot only if need be."""
        self.read()
        if self.running is owner and self.steady and self._thread != threading.get_ident():
            return  # another thread's reading is provisional, and must not stall the owner
        if self._gaps or self._ran is not owner or self._held_by_others(owner) > tolerance:
            self._reconcile()

    def make_workspaces(self, index: int) -> None:
        """Call in a gap."""
        before = self.readings[index].now.requested
        self._allocator.make_workspaces(index)
        self.read()
        self.workspaces += self.readings[index].now.requested - before

    def blocks_of(self, owner: Owner) -> list[Block]:
        self.list_blocks()
        return [block for addresses in self._addresses for block in addresses.blocks_of(owner)]

    def waiting_bytes(self, owner: Owner, index: int) -> int:
        """What it had freed at the last snapshot, but another stream might still have used."""
        return self._addresses[index].waiting_bytes(owner)

    def list_blocks(self) -> None:
        self.read()
        self._reconcile()

    def empty_history(self) -> None:
        if self._is_recording:
            self.list_blocks()

    def trace(self, owner: Owner, min_size: int | None) -> None:
        if min_size == owner.trace_from:
            return
        self.list_blocks()
        owner.trace_from = min_size
        (self._tracing.discard if min_size is None else self._tracing.add)(owner)
        if self._allocator.is_initialised():  # recording would initialise it
            self._restart_history()

    def _restart_history(self) -> None:
        self._is_recording = self._wants_history()
        self.history.restart(self._is_recording)

    def _wants_history(self) -> bool:
        """It slows every allocation, so an idle owner must not keep it on for a busy one."""
        in_gap = self.running is None and not self.steady
        return self._latest in self._tracing or (in_gap and self.default in self._tracing)

    def _note_refusal(self, size: int, free: int) -> None:
        owner = self.running or self.default
        if owner and (owner.refused is None or size > owner.refused.size):
            site = site_of_caller()
            owner.refused = Refused(size, free, site and site.line)

    def _catch_start(self) -> None:
        """An engine starts the runtime, looks at its memory and makes its buffers, all in one turn.

        The history has to be on by then, or those buffers would have no line.
        """
        if self._tracing and not self.readings:
            self.read()

    def _start(self) -> None:
        count = self._allocator.device_count()
        self.initialiser = self.running
        self.readings = [Reading()] * count
        self._addresses = [Addresses(index, self._note) for index in range(count)]
        self._allocator.on_refusal(self._note_refusal)
        self._restart_history()

    def _account_for(self, index: int, before: Reading, after: Reading) -> None:
        allocated = after.allocations_ever != before.allocations_ever
        owner = self.running
        if owner is None and not allocated and index not in self._gaps:
            owner = self._likely_owner_of_frees(index, before, after)
        if owner is not None:
            owner.on[index].follow(before, after)
            self._ran = owner
            if allocated:
                self._allocated_on.add(index)
            return
        if self.default:
            self.default.on[index].follow(before, after)
        gap = self._gaps.setdefault(index, Gap(after_unlisted=index in self._allocated_on))
        gap.growth += after.now.requested - before.now.requested
        if allocated:
            # The second figure stands in for the first if someone has reset the running totals.
            made = after.requested_ever - before.requested_ever
            gap.allocated += max(made, after.peak.requested - before.now.requested, 1)
            self._end_steady_state()

    def _likely_owner_of_frees(self, index: int, before: Reading, after: Reading) -> Owner | None:
        """Whose blocks a gap freed, where that needs no snapshot yet."""
        if self._latest is None:
            return None
        owned = self._latest.on[index]
        if owned.now == before.now:  # it has every byte
            return self._latest
        # Each step's output is freed after the step, which leaves the owner where it was before.
        left = owned.now.requested - (before.now.requested - after.now.requested)
        if self.steady and left >= owned.listed and after.now.reserved == before.now.reserved:
            self._assumed = True
            self._assumed_gaps += 1
            return self._latest
        return None

    def _end_steady_state(self) -> None:
        self._patience *= 2 if self.steady else 1
        self._start_counting_again()

    def _start_counting_again(self) -> None:
        self._turns_in_a_row, self._assumed_gaps, self._check_at = 0, 0, 1

    def _held_by_others(self, owner: Owner) -> int:
        held = sum(
            reading.now.requested - owner.on[index].now.requested
            for index, reading in enumerate(self.readings)
        )
        return held - self.workspaces

    def _reconcile(self) -> None:
        if (self._ran or self._gaps) and self._allocator.is_initialised():
            with collector_paused():
                self._take_snapshot()

    def _take_snapshot(self) -> None:
        snapshot = self._allocator.snapshot()
        self.snapshots += 1
        for index, addresses in enumerate(self._addresses):
            events = self.history.events(snapshot, index)
            gap = self._gaps.get(index, Gap())
            whole = self.readings[index].now if self.running and self.running is self._ran else None
            foreign = addresses.update(
                snapshot, self.snapshots, events, self._ran, gap, whole, self.default
            )
            if foreign and self._assumed:
                self._end_steady_state()
        self._ran, self._allocated_on, self._gaps, self._assumed = None, set(), {}, False
        self._restart_history()
