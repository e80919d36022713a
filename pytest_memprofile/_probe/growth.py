"""Looks closer at memory that keeps growing from request to request: a class for each place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import psutil

from pytest_memprofile._data.profile import Retained
from pytest_memprofile._data.sizes import KiB
from pytest_memprofile._meters.protocol import Account, Block
from pytest_memprofile._probe import host_inspection
from pytest_memprofile._probe.bounds import Bound
from pytest_memprofile._probe.containers import ContainerSizes, Grown, KnownCache, addresses_in
from pytest_memprofile._probe.holders import Roots, apart_from, kept_by_test_tools
from pytest_memprofile._probe.host_memory import HostShare
from pytest_memprofile._probe.retention import explain_growth, held_only_by
from pytest_memprofile._probe.tracing import Tracing
from pytest_memprofile._processes import link

_REQUESTS_INSPECTED = 4


@dataclass(frozen=True)
class Holders:
    """Where to look for what an instance keeps."""

    roots: Callable[[], Roots] = dict
    caches: Callable[[], Sequence[KnownCache]] = tuple

    def test_objects(self) -> Roots:
        return {**apart_from(link.test_objects(), self.roots()), **kept_by_test_tools()}

    def cached(self, *, on_device: bool) -> set[int]:
        """The addresses of the tensors that the engine's own caches hold by right."""
        sized = (c for c in self.caches() if c.limit_bytes and c.on_device == on_device)
        return addresses_in({str(id(c)): c.container for c in sized if c.keeps_to_its_limit()})


def with_bound(kept: Retained, bounds: Sequence[Bound], served: int, room: int) -> Retained:
    size = kept.total_bytes
    return replace(
        kept, bound=next((str(b) for b in bounds if _holds(b, size, served, room)), None)
    )


def _holds(bound: Bound, bytes_per_request: int, served: int, room: int) -> bool:
    grown = bytes_per_request * served
    return bound.holds(entry_bytes=bytes_per_request, grown_bytes=grown, room_bytes=room)


def host_room() -> int:
    return int(psutil.virtual_memory().total)


class DeviceGrowthWatch:
    """Made when the allocator's bytes first seem to be growing."""

    def __init__(self, account: Account, tracing: Tracing, holders: Holders, served: int) -> None:
        self._account, self._tracing, self._holders = account, tracing, holders
        self._since, self._before = served, set(account.blocks())
        self._not_leaked: set[Block] | None = None
        self.kept: tuple[Retained, ...] = ()
        self.blocks_gained = 0
        tracing.want(self, 1)

    def advance(self, served: int) -> None:
        if served >= self._since + _REQUESTS_INSPECTED:
            self.stop()

    def stop(self) -> None:
        self._tracing.want(self, None)

    def grown_bytes(self) -> int:
        return sum(block.size for block in self._new_blocks())

    def outlived(self, served: int, freed_by_close: int) -> int:
        return (self.grown_bytes() + freed_by_close) // (served - self._since)

    def explain(self, served: int) -> None:
        requests, room = served - self._since, self._account.device.total_bytes
        blocks = sorted(self._new_blocks(), key=lambda block: block.serial)
        freed = self._before.difference(self._account.blocks())
        self.blocks_gained = len(blocks) - len(freed)
        lines = {block.size: block.line for block in blocks if block.line}
        named = [replace(block, line=block.line or lines.get(block.size)) for block in blocks]
        kept = explain_growth(
            named,
            self._holders.roots(),
            lambda bound, size: _holds(bound, size // requests, served, room),
        )
        self.kept = tuple(
            replace(
                k, count=max(round(k.count / requests), 1), total_bytes=k.total_bytes // requests
            )
            for k in kept
            if k.count > 1 or requests == 1
        )

    def _new_blocks(self) -> set[Block]:
        blocks, holders = set(self._account.blocks()) - self._before, self._holders
        if self._not_leaked is None:  # asked once, while the instance is there to compare with
            cached = holders.cached(on_device=True)
            self._not_leaked = held_only_by(holders.test_objects(), blocks, holders.roots())
            self._not_leaked |= {block for block in blocks if block.address in cached}
        return blocks - self._not_leaked


class OutsideTorchGrowthWatch:
    """Asks the driver, at ever longer intervals, whether the growth is this process's."""

    def __init__(self, account: Account, served: int) -> None:
        self._account, self._since = account, served
        self._before, self._next = self._read(), served + 2
        self.confirmed: int | None = None

    def advance(self, served: int) -> None:
        if served >= self._next:
            self.confirm(served)

    def confirm(self, served: int) -> None:
        self.confirmed = max(self._read() - self._before, 0) // (served - self._since)
        self._next = 2 * served - self._since

    def _read(self) -> int:
        usage = self._account.usage()
        return usage.outside_torch - usage.unmapped


class HostGrowthWatch:
    """Made when host memory first seems to be growing."""

    def __init__(
        self, host: HostShare, holders: Holders, on_device: Callable[[], set[int]], served: int
    ) -> None:
        self._host, self._holders, self._on_device, self._since = host, holders, on_device, served
        self._container_sizes = ContainerSizes(holders.roots(), holders.caches(), served)
        self._cached = holders.cached(on_device=False)
        self._before = host.read()
        self._inspecting = host_inspection.start_inspection()
        self._growth: host_inspection.HostGrowth | None = None
        self._bytes_of_test = 0  # per request
        self.kept: tuple[Retained, ...] = ()

    def advance(self, served: int) -> None:
        if self._inspecting and served >= self._since + _REQUESTS_INSPECTED:
            self.explain(served)  # the process may be killed before the test is over

    def outlived(self, served: int, freed_by_close: int) -> int:
        left = max(self._host.read() + freed_by_close - self._before, 0)
        return max(left // (served - self._since) - self._bytes_of_test, 0)

    def explain(self, served: int) -> None:
        holders, on_device = self._holders, self._on_device()
        if self._inspecting:
            self._inspecting = False
            self._growth = host_inspection.finish_inspection(
                served - self._since, holders.roots(), holders.test_objects(), on_device
            )
            if holders.cached(on_device=False) - self._cached:
                self._growth = None  # its line may be that of a cache which is meant to fill
        growth = self._growth
        if growth:
            self.kept = (with_bound(growth.kept, growth.bounds, served, host_room()),)
            self._bytes_of_test = growth.kept.total_bytes if growth.is_the_tests else 0
        if not growth or not growth.kept.holder:
            grown = self._container_sizes.grown(
                holders.roots(), holders.caches(), served, on_device
            )
            line = growth.kept.line if growth else None
            if kept := on_one_side(grown, served, on_device=False, room=host_room(), smallest=1):
                self.kept = (replace(kept[0], line=line), *kept[1:])


def on_one_side(
    grown: Sequence[Grown], served: int, *, on_device: bool, room: int, smallest: int = KiB
) -> tuple[Retained, ...]:
    return tuple(
        with_bound(each.kept, each.bounds, served, room)
        for each in grown
        if each.on_device == on_device and each.kept.total_bytes >= smallest
    )
