"""The meter protocol, over a caching allocator."""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterator

from pytest_memprofile._data.profile import Device
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.accelerator.addresses import NEGLIGIBLE
from pytest_memprofile._meters.accelerator.allocator import Allocator
from pytest_memprofile._meters.accelerator.attribution import Attribution
from pytest_memprofile._meters.accelerator.outside import OutsideTorch
from pytest_memprofile._meters.accelerator.owners import Owner, OwnerUsage
from pytest_memprofile._meters.protocol import Account, Block, Refused, Usage
from pytest_memprofile._meters.sites import Site

_MOST_NOTES = 16


class AcceleratorMeter:
    tells_threads_apart = False

    def __init__(self, allocator: Allocator) -> None:
        self.tensor_device_type = allocator.tensor_device_type
        self.description = allocator.description
        self.allocator = allocator
        self.lock = threading.RLock()
        self.attribution = Attribution(allocator, self.lock, self._note)
        self.outside: dict[int, OutsideTorch] = {}  # of the devices that have been bound
        self._scopes: list[tuple[Owner, int]] = []  # of all threads, each with its thread's id
        self._notes: list[str] = []
        self._unseen = 0
        os.register_at_fork(after_in_child=self._leave_parents_scopes)

    def open_account(self) -> Account:
        if not self.allocator.is_initialised():
            self.allocator.before_initialisation()
        return AcceleratorAccount(self)

    def open_default_account(self, *, from_the_start: bool = False) -> Account:
        return _DefaultAccount(self, from_the_start)

    def _open_device(self) -> int | None:
        index = self.allocator.current_device() if self.allocator.is_initialised() else None
        return index if index is not None and self.allocator.has_context(index) else None

    def used_if_open(self) -> int | None:
        return None if (index := self._open_device()) is None else self.allocator.used_bytes(index)

    def context_bytes(self) -> int:
        if (index := self._open_device()) is None:
            return 0
        with self.lock:
            self.attribution.read()
            reserved = self.attribution.readings[index].now.reserved
        size = self.allocator.process_bytes(index, reserved)
        return max(size - reserved, 0) if isinstance(size, int) else 0

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        attribution = self.attribution
        with self.lock:
            attribution.read()
            seen = {
                index: attribution.peaks.as_others_see(index)
                for index in range(len(attribution.readings))
            }
            reserved = sum(reading.now.reserved for reading in attribution.readings)
            self._unseen += 1
        try:
            yield
        finally:
            with self.lock:
                self._unseen -= 1
                attribution.read()
                if sum(reading.now.reserved for reading in attribution.readings) > reserved:
                    self.allocator.empty_cache()
                    attribution.read()
                for index in range(len(attribution.readings)):
                    attribution.peaks.put_back(index, seen.get(index, {}))

    def device_used_bytes(self, index: int) -> int:
        if not self.allocator.is_initialised():
            raise MemprofileError(
                "the device cannot be read: this process never initialised it, "
                "or was forked from one that had"
            )
        return self.allocator.used_bytes(index)

    def host_bytes_of_device(self) -> tuple[int, int]:
        with self.lock:
            self.attribution.empty_history()  # it grows with each request, and would look leaked
        return 0, 0

    def snapshot(self, *, keeps_on: bool) -> object:
        with self.lock:
            return self.attribution.history.snapshot(keeps_on=keeps_on)

    def free_workspaces(self) -> None:
        if self.allocator.is_initialised() and not self.attribution.workspaces:
            self.allocator.free_workspaces()

    def take_notes(self) -> list[str]:
        notes, self._notes = self._notes, []
        return notes

    def bind(self, owner: Owner, owns_process: bool | None) -> int:
        with self.lock:
            self.attribution.read()
            if owns_process is None:
                owns_process = self.attribution.initialiser is owner and not self.outside
            index = self.allocator.current_device()
            self.attribution.read()
            if not owns_process and not self._unseen:
                self._reset_device_state(index)
            if index not in self.outside:
                process_owner = owner if owns_process else None
                self.outside[index] = OutsideTorch(
                    self.allocator, self.attribution, index, self._note, process_owner=process_owner
                )
        return index

    def _reset_device_state(self, index: int) -> None:
        """Have an instance find the device the same, whichever tests ran before it."""
        running = self.attribution.running
        self._switch(None)
        default = self.attribution.set_default(None)
        try:
            with self.unseen():
                self.allocator.empty_cache()
                if index not in self.outside:
                    self.attribution.make_workspaces(index)
        finally:
            self.attribution.set_default(default)
            self._switch(running)

    def forget(self, owner: Owner) -> None:
        with self.lock:
            self.attribution.trace(owner, None)
            for outside in self.outside.values():
                if outside.process_owner is owner:
                    outside.process_owner = None

    def enter(self, owner: Owner) -> None:
        thread = threading.get_ident()
        with self.lock:
            if any(other is not owner and there != thread for other, there in self._scopes):
                self._note(
                    "two instances ran at once in threads of one process, and what either "
                    "allocated meanwhile went to the one that started last"
                )
            self._switch(owner)
            self._scopes.append((owner, thread))

    def exit(self, owner: Owner) -> None:
        with self.lock:
            own = [at for at, scope in enumerate(self._scopes) if scope[0] is owner]
            here = [at for at in own if self._scopes[at][1] == threading.get_ident()]
            if own:
                del self._scopes[(here or own)[-1]]
                self._switch(self._scopes[-1][0] if self._scopes else None)

    def _switch(self, owner: Owner | None) -> None:
        if owner is self.attribution.running:
            return
        self.attribution.switch(owner)
        if self.allocator.is_initialised():
            for outside in self.outside.values():
                outside.switch(owner)

    def _note(self, note: str) -> None:
        if note not in self._notes and len(self._notes) < _MOST_NOTES:
            self._notes.append(note)

    def _leave_parents_scopes(self) -> None:
        self.lock._at_fork_reinit()  # type: ignore[attr-defined]  # another thread may have held it
        self._scopes.clear()
        self.attribution.running = self.attribution.default = None


class AcceleratorAccount:
    def __init__(self, meter: AcceleratorMeter) -> None:
        self._meter = meter
        self._attribution = meter.attribution
        self._owner = meter.attribution.new_owner()
        self._index = 0
        self._device: Device | None = None
        self._call_start = 0

    @property
    def device(self) -> Device:
        # To ask before `bind` would put a context on device 0, whichever the engine then takes.
        return self._device or Device(f"unbound {self._meter.tensor_device_type}", 0, "hardware")

    def bind(self, *, owns_process: bool | None = None) -> None:
        self._index = self._meter.bind(self._owner, owns_process)
        self._device = self._meter.allocator.describe(self._index)

    def enter(self) -> None:
        self._meter.enter(self._owner)

    def exit(self) -> None:
        self._meter.exit(self._owner)

    def expect_own_threads(self) -> None:
        """The allocator cannot tell threads apart."""

    def reader(self) -> Callable[[], int]:
        return self._read

    def _read(self) -> int:
        attribution, index = self._attribution, self._index
        with self._meter.lock:
            if attribution.running is not self._owner or not attribution.readings:
                return self._refreshed().now.in_use
            own, then = self._owner.on[index].now, attribution.readings[index].now
            # `Levels.in_use`, spelt out since this runs after every layer.
            in_use = attribution.peaks.counters.in_use(index)
            in_use += own.requested - own.active + own.allocated
            return max(in_use - (then.requested - then.active + then.allocated), 0)

    def _refreshed(self) -> OwnerUsage:
        self._attribution.refresh(self._owner, NEGLIGIBLE)
        return self._owner.on[self._index]

    def _listed(self) -> OwnerUsage:
        self._attribution.list_blocks()
        return self._owner.on[self._index]

    def _outside(self) -> OutsideTorch | None:
        is_live = self._device and self._meter.allocator.is_initialised()
        return self._meter.outside[self._index] if is_live else None

    def usage(self) -> Usage:
        with self._meter.lock:
            owned = self._listed()
            if not self._attribution.readings:
                return Usage(0, 0, 0, 0)  # without a runtime there is nothing on the device
            own, waiting = owned.now, self._attribution.waiting_bytes(self._owner, self._index)
            beyond = outside.bytes_of(self._owner) if (outside := self._outside()) else 0
            return Usage(
                own.allocated,
                own.requested - waiting,
                own.reserved,
                outside_torch=max(beyond, 0),
                unmapped=max(-beyond, 0),
                in_pools=owned.in_pools,
                idle_in_pools=owned.idle_in_pools,
            )

    def read_outside_torch(self) -> int:
        with self._meter.lock:
            self._attribution.read()
            return outside.estimate(self._owner) if (outside := self._outside()) else 0

    def take_peak(self) -> int:
        with self._meter.lock:
            return self._refreshed().take_peak()

    def begin_call(self) -> None:
        with self._meter.lock:
            self._attribution.read()
            owned = self._owner.on[self._index]
            self._call_start = owned.call_peak = owned.now.requested

    def call_bytes(self) -> tuple[int, int]:
        with self._meter.lock:
            self._attribution.read()
            owned = self._owner.on[self._index]
            return owned.call_peak - self._call_start, owned.now.requested - self._call_start

    def take_refused(self) -> Refused | None:
        refused, self._owner.refused = self._owner.refused, None
        return refused

    def give_up(self, addresses: Collection[int]) -> None:
        with self._meter.lock:
            self._attribution.give_up(self._owner, addresses)

    def take_fragmentation(self) -> int | None:
        with self._meter.lock:
            return self._listed().take_fragmentation()

    def elsewhere(self) -> dict[int, int] | None:
        with self._meter.lock:
            self._attribution.read()
            others = (
                index for index in range(len(self._attribution.readings)) if index != self._index
            )
            return {i: self._owner.on[i].highest or self._context_on(i) for i in others} or None

    def _context_on(self, index: int) -> int:
        """A context costs hundreds of MiB with no tensor in it. It is the whole process's."""
        outside, allocator = self._outside(), self._meter.allocator
        if not (outside and outside.process_owner is self._owner and allocator.has_context(index)):
            return 0
        size = allocator.process_bytes(index, 0)
        return size if isinstance(size, int) else 1  # the driver cannot say how much

    def trace(self, min_size: int | None) -> None:
        with self._meter.lock:
            self._attribution.trace(self._owner, min_size)

    def serial(self) -> int:
        with self._meter.lock:
            self._attribution.list_blocks()
            return self._attribution.snapshots

    def blocks(self) -> list[Block]:
        with self._meter.lock:
            return self._attribution.blocks_of(self._owner)

    def take_peak_blocks(self) -> list[Block]:
        with self._meter.lock:
            if self._owner.trace_from is not None:
                self._attribution.list_blocks()
            return self._owner.on[self._index].take_peak_blocks()

    def take_largest_blocks(self) -> dict[Site, int]:
        with self._meter.lock:
            owned = self._listed()
            largest, owned.largest_blocks = owned.largest_blocks, {}
            return largest

    def close(self) -> None:
        self._meter.forget(self._owner)


class _DefaultAccount(AcceleratorAccount):
    """Its own device is the one on which it has held the most."""

    def __init__(self, meter: AcceleratorMeter, from_the_start: bool) -> None:
        super().__init__(meter)
        with meter.lock:
            if from_the_start and not self._attribution.readings:
                self._outer, self._attribution.default = self._attribution.default, self._owner
            else:
                self._outer = self._attribution.set_default(self._owner)

    def _refreshed(self) -> OwnerUsage:
        return self._listed()

    def _listed(self) -> OwnerUsage:
        self._attribution.list_blocks()
        on = self._owner.on
        self._index = max(on, key=lambda index: on[index].highest, default=0)
        return on[self._index]

    def close(self) -> None:
        meter = self._meter
        with meter.lock:
            self._attribution.set_default(self._outer)
            super().close()
            if self._listed().highest > NEGLIGIBLE:  # what comes next finds the device as it was
                with meter.unseen():
                    meter.allocator.empty_cache()
