"""Samples an instance between requests, in bounded space, and looks closer if it keeps growing."""

from collections.abc import Callable
from dataclasses import replace

import psutil

from pytest_memprofile._data.profile import Kept, Requests
from pytest_memprofile._data.sizes import KiB
from pytest_memprofile._data.trends import MIN_REQUEST_SAMPLES, request_growth
from pytest_memprofile._meters.protocol import Account, Block, Meter
from pytest_memprofile._probe import host_inspection
from pytest_memprofile._probe.bounds import Bound
from pytest_memprofile._probe.collector import CollectorWatch
from pytest_memprofile._probe.holders import Roots, apart_from
from pytest_memprofile._probe.host_memory import HostShare, python_object_bytes
from pytest_memprofile._probe.retention import explain_growth, held_only_by
from pytest_memprofile._probe.tracing import Tracing
from pytest_memprofile._processes import link

_MOST_SAMPLES = 64
_FIRST_LOOK = MIN_REQUEST_SAMPLES // 2
_REQUESTS_INSPECTED = 4
_HOST_NOISE = 8 * KiB  # a request


class RequestLog:
    """The requests of one test."""

    def __init__(
        self, meter: Meter, account: Account, tracing: Tracing, roots: Callable[[], Roots]
    ) -> None:
        self._account, self._tracing, self._roots = account, tracing, roots
        self._read = account.reader()
        self._host = HostShare(meter)
        self._collector = CollectorWatch(self._read if meter.tensor_device_type == "cpu" else int)
        self._count = self._arrivals = 0
        self._stride = 1
        self._objects: tuple[int, int] | None = None  # requests served, and the bytes by then
        self._next_look_at_objects = _FIRST_LOOK // 2
        self._samples: list[tuple[int, int, int]] = []  # served, device, host
        # Where each side was when it first looked like climbing.
        self._device_mark: tuple[int, set[Block]] | None = None
        self._host_mark: tuple[int, int] | None = None
        self._device_inspected_until = self._host_inspected_until = 0
        self._freed_by_close = [0, 0]
        self._kept_on_device: tuple[Kept, ...] = ()
        self._host_bytes_of_test = 0  # a request
        self._kept_on_host: tuple[Kept, ...] = ()
        self._host_growth: host_inspection.HostGrowth | None = None
        self._the_tests: set[Block] | None = None
        self._outlived: tuple[int | None, int | None] | None = None

    def arrive(self, count: int) -> None:
        """Call as requests begin, before they have allocated anything."""
        self._host.take_turn()
        if 0 < self._device_inspected_until <= self._count:
            self._end_device_inspection()
        if 0 < self._host_inspected_until <= self._count:
            self._end_host_inspection()
        if self._arrivals == self._next_look_at_objects and not self._host.counts_objects:
            self._look_at_objects()
        # tracemalloc's own tables would count as growth.
        if self._arrivals % self._stride == 0 and not self._host_inspected_until:
            self._sample()
        self._arrivals += 1
        self._count += count

    def before_close(self) -> None:
        self._end_inspections()
        if self._outlived is None:
            self._explain()
            self._freed_by_close = [self._new_device_bytes(), self._host.read()]

    def after_close(self) -> None:
        if self._outlived is None:
            self._freed_by_close[0] -= self._new_device_bytes()
            self._freed_by_close[1] -= self._host.read()

    def settle(self) -> None:
        """Call once the test has returned, and so has dropped the outputs that it held."""
        if self._outlived is not None:
            return
        self._end_inspections()
        self._explain()
        device = host = None
        if self._device_mark:
            left = self._new_device_bytes() + self._freed_by_close[0]
            device = left // (self._count - self._device_mark[0])
        if self._host_mark:
            left = self._host.read() + self._freed_by_close[1] - self._host_mark[1]
            host = max(left, 0) // (self._count - self._host_mark[0])
            host = max(host - self._host_bytes_of_test, 0)
        self._outlived = device, host

    def let_go(self) -> None:
        self._roots, self._device_mark, self._host_growth = dict, None, None

    def summary(self, base_bytes: int) -> Requests | None:
        samples = list(self._samples)
        if not samples:
            return None
        served, device, host = zip(*samples, strict=True)
        return Requests(
            self._count,
            served,
            tuple(held + base_bytes for held in device),
            host,
            *(self._outlived or (None, None)),
            self._kept_on_device,
            self._kept_on_host,
            self._collector.most_freed,
        )

    def _look_at_objects(self) -> None:
        before, now = self._objects, (self._count, python_object_bytes())
        if before and now[1] - before[1] > _HOST_NOISE * (now[0] - before[0]):
            self._host.count_objects()
        self._objects = now
        self._next_look_at_objects *= 2

    def _sample(self) -> None:
        self._samples.append((self._count, self._read(), self._host.read()))
        if len(self._samples) == _MOST_SAMPLES:
            self._samples = self._samples[::2]
            self._stride *= 2
        if len(self._samples) < _FIRST_LOOK:
            return
        if not self._device_mark and self._climb(1, above=0):
            self._device_mark = self._count, set(self._account.blocks())
            self._tracing.want(self, 1)
            self._device_inspected_until = self._count + _REQUESTS_INSPECTED
        if not self._host_mark and self._climb(2, above=_HOST_NOISE):
            self._host_mark = self._count, self._samples[-1][2]
            if host_inspection.start_inspection():
                self._host_inspected_until = self._count + _REQUESTS_INSPECTED

    def _climb(self, column: int, *, above: int) -> bool:
        middle, last = self._samples[len(self._samples) // 2], self._samples[-1]
        if last[column] - middle[column] <= above * (last[0] - middle[0]) // 2:
            return False
        served, held = ([sample[i] for sample in self._samples] for i in (0, column))
        return request_growth(served, held) > above

    def _new_blocks(self) -> set[Block]:
        if not self._device_mark:
            return set()
        blocks = set(self._account.blocks()) - self._device_mark[1]
        if self._the_tests is None:  # asked once, while the instance is there to compare with
            self._the_tests = held_only_by(self._test_objects(), blocks, self._roots())
        return blocks - self._the_tests

    def _test_objects(self) -> Roots:
        return apart_from(link.test_objects(), self._roots())

    def _new_device_bytes(self) -> int:
        return sum(block.size for block in self._new_blocks())

    def _explain(self) -> None:
        self._collector.stop()
        self._explain_device()
        growth, self._host_growth = self._host_growth, None
        if growth:
            size, room = growth.kept.total_bytes, psutil.virtual_memory().total
            bound = next((str(b) for b in growth.bounds if self._holds(b, size, room)), None)
            self._kept_on_host = (replace(growth.kept, bound=bound),)
            self._host_bytes_of_test = size if growth.is_the_tests else 0

    def _holds(self, bound: Bound, bytes_a_request: int, room: int) -> bool:
        grown = bytes_a_request * self._count
        return bound.holds(entry_bytes=bytes_a_request, grown_bytes=grown, room_bytes=room)

    def _explain_device(self) -> None:
        if not self._device_mark or self._kept_on_device or not self._climb(1, above=0):
            return
        requests = self._count - self._device_mark[0]
        blocks = sorted(self._new_blocks(), key=lambda block: block.serial)
        lines = {block.size: block.line for block in blocks if block.line}
        named = [replace(block, line=block.line or lines.get(block.size)) for block in blocks]
        room = self._account.device.total_bytes
        kept = explain_growth(
            named, self._roots(), lambda bound, size: self._holds(bound, size // requests, room)
        )
        self._kept_on_device = tuple(
            replace(
                k, count=max(round(k.count / requests), 1), total_bytes=k.total_bytes // requests
            )
            for k in kept
            if k.count > 1 or requests == 1
        )

    def _end_inspections(self) -> None:
        self._end_device_inspection()
        if self._host_inspected_until:
            self._end_host_inspection()

    def _end_device_inspection(self) -> None:
        self._tracing.want(self, None)
        self._device_inspected_until = 0

    def _end_host_inspection(self) -> None:
        assert self._host_mark is not None
        self._host_inspected_until = 0
        requests = self._count - self._host_mark[0]
        on_device = {block.address for block in self._account.blocks()}
        self._host_growth = host_inspection.finish_inspection(
            requests, self._roots(), self._test_objects(), on_device
        )
        self._kept_on_host = (self._host_growth.kept,) if self._host_growth else ()
