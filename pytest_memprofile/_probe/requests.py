"""Samples an instance between requests, in bounded space, and looks closer if it keeps growing."""

import contextlib
import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_memprofile._data.places import Sizes
from pytest_memprofile._data.profile import Requests, Retained
from pytest_memprofile._data.rates import DEVICE, HEAP_NOISE, HOST, growths
from pytest_memprofile._data.sizes import KiB
from pytest_memprofile._data.trends import MIN_REQUEST_SAMPLES, request_growth
from pytest_memprofile._devices import host_heap
from pytest_memprofile._meters.protocol import Account, Meter
from pytest_memprofile._probe.collector import CollectorWatch
from pytest_memprofile._probe.containers import ContainerSizes, allowed_bytes
from pytest_memprofile._probe.growth import (
    DeviceGrowthWatch,
    Holders,
    HostGrowthWatch,
    OutsideTorchGrowthWatch,
    host_room,
    on_one_side,
)
from pytest_memprofile._probe.host_memory import HostShare
from pytest_memprofile._probe.tracing import Tracing
from pytest_memprofile._processes import link

_MOST_SAMPLES = 64
_FIRST_LOOK = MIN_REQUEST_SAMPLES // 2  # in requests
_FEWEST_SAMPLES = 4  # that can show a trend
_LAST_CALLS = 3  # as in stop, join and close
_WORTH_A_LOOK = 8 * KiB  # for each request on the host, or less if it adds up to half the noise

# The highest rates in this process so far: by memory, and by what held the growth.
_highest_rates: dict[str, Sizes] = {}


@dataclass(frozen=True)
class OnDevice:
    meter: Meter
    account: Account
    tracing: Tracing


class _Sample(NamedTuple):
    served: int
    device: int
    host: int
    outside_torch: int


class RequestLog:
    """The requests of one test, or its repeats of other work, such as sleep."""

    def __init__(
        self,
        host: HostShare,
        holders: Holders,
        device: OnDevice | None = None,
        *,
        first_look: int = _FIRST_LOOK,
        in_rounds: bool = False,
    ) -> None:
        """`in_rounds` promises enough batches for a trend, so that none is looked into."""
        self._in_rounds = in_rounds
        if not in_rounds and os.getpid() not in link.local_gate:  # which would have said so
            host_heap.begin_test()
        self._earlier = copy.deepcopy(_highest_rates), host_heap.left_by_earlier_tests()
        self._blocks_gained = 0
        self._host, self._holders, self._device = host, holders, device
        self._first_look = first_look
        self._read = device.account.reader() if device else int
        on_cpu = device and device.meter.tensor_device_type == "cpu"
        self._collector = CollectorWatch(self._read if on_cpu else int)
        self._count = self._arrivals = self.queued = 0
        self._stride = 1
        self._objects: tuple[int, int] | None = None  # requests served, and the bytes by then
        self._next_look_at_objects = first_look // 2
        self._samples: list[_Sample] = []
        self._on_device: DeviceGrowthWatch | None = None
        self._on_host: HostGrowthWatch | None = None
        self._outside: OutsideTorchGrowthWatch | None = None
        self._container_sizes: ContainerSizes | None = None  # as the first batch came
        self._batch: tuple[tuple[Retained, ...], tuple[Retained, ...]] | None = None
        self._freed_by_close = [0, 0]
        self._before_call: dict[str, int] = {}
        self._emptied: dict[str, tuple[int, int]] = {}  # by then: the requests, and the arrivals
        self._explained = False
        self._kept: tuple[tuple[Retained, ...], tuple[Retained, ...]] = (), ()
        self._outlived: tuple[int | None, int | None] | None = None

    @property
    def is_looking(self) -> bool:
        """Whether its verdict will depend on what the host still holds after the test."""
        return bool(self._on_host or self._container_sizes)

    def queue(self) -> None:
        """Call as a request is handed in, if it then waits to arrive with others."""
        self.queued += 1
        self._expect(self.queued, done=self.queued)

    def arrive(self, count: int) -> None:
        """Call as requests begin, before they have allocated anything."""
        self._host.take_turn()
        self._expect(count, done=0)
        for watch in (self._on_device, self._on_host, self._outside):
            if watch:
                watch.advance(self._count)
        if self._arrivals == self._next_look_at_objects and not self._host.counts_objects:
            self._look_at_objects()
        if self._arrivals % self._stride == 0:
            self._sample()
        self._arrivals += 1
        self._count += count
        self.queued = 0

    def begin_call(self) -> None:
        self._before_call = self._levels_of_growing()

    def end_call(self) -> None:
        """What a call frees is the instance's own, and not an output that the test had kept."""
        for memory, level in self._levels_of_growing().items():
            first = self._samples[0].device if memory == DEVICE else self._samples[0].host
            if (before := self._before_call.get(memory, first)) - level > (before - first) / 2 > 0:
                self._emptied[memory] = self._count, self._arrivals

    def _levels_of_growing(self) -> dict[str, int]:
        watched = (DEVICE, self._on_device, self._read), (HOST, self._on_host, self._host.read)
        return {memory: read() for memory, watch, read in watched if watch}

    def explain(self) -> None:
        """Name what has grown. Call it while the instance is still there."""
        if self._explained:
            return
        self._explained = True
        self._collector.stop()
        if self._on_host:
            self._on_host.explain(self._count)
        if self._on_device:
            self._on_device.stop()
            if self._is_growing("device", above=0):
                self._on_device.explain(self._count)
                self._blocks_gained = self._on_device.blocks_gained
        if self._outside and self._outside.confirmed is None:
            self._outside.confirm(self._count)
        if self._container_sizes and self._count - self._container_sizes.served >= _FIRST_LOOK:
            roots, caches, served = self._holders.roots(), self._holders.caches(), self._count
            grown = self._container_sizes.grown(roots, caches, served, self._addresses())
            room = self._device.account.device.total_bytes if self._device else 0
            self._batch = (
                on_one_side(grown, served, on_device=True, room=room),
                on_one_side(grown, served, on_device=False, room=host_room()),
            )

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """What is freed or allocated inside, as by a close, is not the test's doing."""
        self.explain()
        if self._outlived is not None:
            yield
            return
        before = self._levels()
        try:
            yield
        finally:
            for side, after in enumerate(self._levels()):
                self._freed_by_close[side] += before[side] - after

    def after_test(self) -> None:
        """Call once the test has returned, and so has dropped the outputs that it held."""
        if self._outlived is not None:
            return
        self.explain()
        device, host = (
            watch.outlived(self._count, freed) if watch else None
            for watch, freed in zip(
                (self._on_device, self._on_host), self._freed_by_close, strict=True
            )
        )
        self._outlived = device, host
        for growth in growths(log) if (log := self.summary(0)) else ():
            highest = _highest_rates.setdefault(growth.memory, {})
            for holder, size in growth.parts.items():
                if 2 * size > growth.noise:
                    highest[holder] = max(size, highest.get(holder, 0))

    def drop_references(self) -> None:
        self._kept = self._what_is_kept()
        self._holders = Holders()
        self._on_device = self._on_host = self._container_sizes = None

    def summary(self, base_bytes: int) -> Requests | None:
        samples = list(self._samples)
        if not samples:
            return None
        served, device, host, outside = zip(*samples, strict=True)
        log = Requests(
            self._count,
            served,
            tuple(held + base_bytes for held in device),
            host,
            *(self._outlived or (None, None)),
            *self._what_is_kept(),
            self._collector.most_freed,
            outside if len(set(outside)) > 1 else (),
            self._outside.confirmed if self._outside else None,
            *(self._batch or (None, None)),
        )
        rates, left = self._earlier
        emptied = {
            memory: sum(each < count for each in served)
            for memory, (count, arrivals) in self._emptied.items()
            if self._arrivals - arrivals < _LAST_CALLS
        }
        return replace(
            log,
            blocks_gained=self._blocks_gained,
            earlier_rates=rates,
            earlier_host_bytes=left,
            emptied_after=emptied,
        )

    def _what_is_kept(self) -> tuple[tuple[Retained, ...], tuple[Retained, ...]]:
        device, host = self._on_device, self._on_host
        return device.kept if device else self._kept[0], host.kept if host else self._kept[1]

    def _levels(self) -> list[int]:
        return [self._on_device.grown_bytes() if self._on_device else 0, self._host.read()]

    def _addresses(self) -> set[int]:
        blocks = self._device.account.blocks() if self._device else ()
        return {block.address for block in blocks}

    def _expect(self, together: int, *, done: int) -> None:
        is_batch = together > 1 and not self._in_rounds
        if is_batch and self._count + together >= _FIRST_LOOK and not self._container_sizes:
            holders = self._holders
            self._container_sizes = ContainerSizes(
                holders.roots(), holders.caches(), self._count + done
            )

    def _look_at_objects(self) -> None:
        before, now = self._objects, (self._count, host_heap.python_object_bytes())
        if before and now[1] - before[1] > self._worth_a_look() * (now[0] - before[0]):
            self._host.count_objects()
        self._objects = now
        self._next_look_at_objects *= 2

    def _sample(self) -> None:
        device, served, caches = self._device, self._count, self._holders.caches()
        self._samples.append(
            _Sample(
                served,
                self._read() - allowed_bytes(caches, on_device=True),
                self._host.read() - allowed_bytes(caches, on_device=False),
                device.account.read_outside_torch() if device else 0,
            )
        )
        if len(self._samples) == _MOST_SAMPLES:
            self._samples = self._samples[::2]
            self._stride *= 2
        if len(self._samples) < _FEWEST_SAMPLES or served + 1 < self._first_look:
            return
        if device and not self._on_device and self._is_growing("device", above=0):
            self._on_device = DeviceGrowthWatch(
                device.account, device.tracing, self._holders, served
            )
        if device and not self._outside and self._is_growing("outside_torch", above=0):
            self._outside = OutsideTorchGrowthWatch(device.account, served)
        if not self._on_host and self._is_growing("host", above=self._worth_a_look()):
            self._on_host = HostGrowthWatch(self._host, self._holders, self._addresses, served)

    def _worth_a_look(self) -> int:
        return min(_WORTH_A_LOOK, HEAP_NOISE // max(self._count, 1))

    def _is_growing(self, place: str, *, above: int) -> bool:
        column = _Sample._fields.index(place)
        middle, last = self._samples[len(self._samples) // 2], self._samples[-1]
        if last[column] - middle[column] <= above * (last.served - middle.served) // 2:
            return False
        served, held = ([sample[i] for sample in self._samples] for i in (0, column))
        return request_growth(served, held) > above
