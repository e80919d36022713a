"""Splits the allocator's statistics, which are the whole process's, between owners.

Time is a row of turns, in each of which one owner runs, and of gaps, in which none does. What the
statistics do in a turn is put down to its owner, which is cheap. That is wrong only where a block
of someone else's was freed, and a snapshot puts it right by address.
"""

import threading
from collections.abc import Callable

from pytest_memprofile._meters.accelerator.addresses import Addresses, Gap
from pytest_memprofile._meters.accelerator.backend import Backend
from pytest_memprofile._meters.accelerator.history import History
from pytest_memprofile._meters.accelerator.holdings import Owner
from pytest_memprofile._meters.accelerator.peaks import Reading, SharedPeaks
from pytest_memprofile._meters.protocol import Block

# An owner that has had this many turns in a row, with nothing allocated in the gaps, is steady:
# its turns end without a snapshot. Each time that proves wrong, it has to wait longer.
STEADY_AFTER_TURNS = 8


class Books:
    """Call everything with the lock held."""

    def __init__(
        self, backend: Backend, lock: threading.RLock, note: Callable[[str], None]
    ) -> None:
        self.peaks = SharedPeaks(backend, lock, before_reset=self.read)
        self.running: Owner | None = None
        self.initialiser: Owner | None = None  # in whose turn the runtime started
        self.readings: list[Reading] = []  # by device; empty until the runtime has started
        self.snapshots = 0  # the serial of a block is the number of the first that had it
        self._backend = backend
        self._note = note
        self._history = History(backend)
        self._tracing: set[Owner] = set()
        self._addresses: list[Addresses] = []
        self._latest: Owner | None = None
        self._thread = 0  # that began the turn
        self._turns_in_a_row, self._patience = 0, STEADY_AFTER_TURNS
        # Since the last snapshot:
        self._ran: Owner | None = None
        self._allocated_on: set[int] = set()
        self._gaps: dict[int, Gap] = {}

    @property
    def steady(self) -> bool:
        return self._turns_in_a_row >= self._patience

    def switch(self, owner: Owner | None) -> None:
        self._thread = threading.get_ident()
        self.read()
        if owner is not None:
            self._turns_in_a_row = self._turns_in_a_row + 1 if owner is self._latest else 0
            self._latest = owner
        if self._gaps or not self.steady:
            self._reconcile()
        self.running = owner

    def read(self) -> None:
        """Bring the running owner up to date with the statistics."""
        if not self._backend.is_initialised():
            return
        if not self.readings:
            self._start()
        # An onlooker must not reset: the owner could reach its peak between our read and our reset.
        reset = self.running is None or self._thread == threading.get_ident()
        for index, before in enumerate(self.readings):
            after = self.readings[index] = self.peaks.read(index, reset=reset)
            allocated = after.allocations_ever != before.allocations_ever
            if allocated or after.now != before.now or after.peak != after.now:
                self._account_for(index, before, after)

    def settle(self, owner: Owner, tolerance: int = 0) -> None:
        """Make the owner's totals right to within the tolerance, by snapshot only if need be."""
        self.read()
        if self._gaps or self._ran is not owner or self._held_by_others(owner) > tolerance:
            self._reconcile()

    def blocks_of(self, owner: Owner) -> list[Block]:
        self.list_blocks()
        return [block for addresses in self._addresses for block in addresses.blocks_of(owner)]

    def list_blocks(self) -> None:
        self.read()
        self._reconcile()

    def trace(self, owner: Owner, min_size: int | None) -> None:
        if min_size == owner.trace_from:
            return
        self.list_blocks()
        owner.trace_from = min_size
        (self._tracing.discard if min_size is None else self._tracing.add)(owner)
        if self._backend.is_initialised():  # recording would initialise it
            self._history.restart(bool(self._tracing))

    def _start(self) -> None:
        count = self._backend.device_count()
        self.initialiser = self.running
        self.readings = [Reading()] * count
        self._addresses = [Addresses(index, self._note) for index in range(count)]
        self._history.restart(bool(self._tracing))

    def _account_for(self, index: int, before: Reading, after: Reading) -> None:
        allocated = after.allocations_ever != before.allocations_ever
        owner = self.running
        if owner is None and not allocated and index not in self._gaps and self._latest:
            # Frees in a gap need no snapshot where one owner has every byte.
            alone = self._latest.on[index].now.requested == before.now.requested
            owner = self._latest if alone else None
        if owner is not None:
            owner.on[index].follow(before, after)
            self._ran = owner
            if allocated:
                self._allocated_on.add(index)
            return
        gap = self._gaps.setdefault(index, Gap(after_unlisted=index in self._allocated_on))
        gap.growth += after.now.requested - before.now.requested
        if allocated:
            # The second figure stands in for the first if someone has reset the running totals.
            made = after.requested_ever - before.requested_ever
            gap.allocated += max(made, after.peak.requested - before.now.requested, 1)
            self._patience *= 2 if self.steady else 1
            self._turns_in_a_row = 0

    def _held_by_others(self, owner: Owner) -> int:
        return sum(
            reading.now.requested - owner.on[index].now.requested
            for index, reading in enumerate(self.readings)
        )

    def _reconcile(self) -> None:
        if not (self._ran or self._gaps) or not self._backend.is_initialised():
            return
        snapshot = self._backend.snapshot()
        self.snapshots += 1
        for index, addresses in enumerate(self._addresses):
            events = self._history.events(snapshot, index)
            gap = self._gaps.get(index, Gap())
            whole = self.readings[index].now if self.running and self.running is self._ran else None
            addresses.update(snapshot, self.snapshots, events, self._ran, gap, whole)
        self._ran, self._allocated_on, self._gaps = None, set(), {}
        self._history.restart(bool(self._tracing))
