"""Notes an instance's host memory in one process, at each moment that a baseline holds."""

import sys
from collections import Counter
from collections.abc import Callable

from pytest_memprofile._data.host import CLOSE, FREED, GLOBAL, HEAP, PINNED, REQUESTS, TOTALS
from pytest_memprofile._data.places import Change, Place
from pytest_memprofile._data.profile import START_UP, HostMemory
from pytest_memprofile._data.sizes import KiB, MiB
from pytest_memprofile._devices import host_heap
from pytest_memprofile._meters.native.host_sites import Origin
from pytest_memprofile._meters.protocol import Meter
from pytest_memprofile._meters.sites import Site
from pytest_memprofile._probe.holders import Roots, apart_from
from pytest_memprofile._probe.holdings import Holdings, OnDevice, holdings
from pytest_memprofile._probe.host_memory import heap_in_use, pinned_bytes
from pytest_memprofile._probe.place_names import package_path, place_of
from pytest_memprofile._processes import link

_SMALLEST_HOLDER, _SMALLEST_TOTAL = 64 * KiB, 4 * MiB  # far below their tolerances
_ENGINES = ("vllm", "vllm_ascend")


class HostLog:
    """Start-up lasts until the first work, by when all of an engine's parts have been built."""

    def __init__(
        self,
        roots: Callable[[], Roots],
        meter: Meter | None = None,
        on_device: OnDevice = ().__contains__,
    ) -> None:
        self._roots, self._meter, self._on_device = roots, meter, on_device
        self._has_process = not link.local_gate  # a fork of pytest's process has its globals too
        is_bound = meter and meter.tensor_device_type == "cpu"  # any other would start its device
        self._first_heap = heap_in_use(meter if is_bound else None, with_objects=True)
        self._last_heap = self._of_other_work = 0
        self._last: Holdings | None = Holdings() if self._has_process else self._of_others()
        self._start_up: Counter[str] = Counter()
        self._before_close: int | None = None
        self._freed = 0
        self._graphs = _graphs_compiled()
        self._is_comparable = True  # its heap, whatever other tests and runs came before
        self.moments: dict[str, HostMemory] = {}

    def begin_work(self) -> None:
        """What came between two tests is neither's."""
        if START_UP not in self.moments:
            start_up = self._note(START_UP)
            self._start_up = Counter(start_up.held if self._has_process else start_up.added)
        elif self._last is None:
            self._last = self._count(self._roots())

    def end_work(self) -> None:
        if START_UP not in self.moments:
            self.begin_work()
        elif self._last is not None and REQUESTS not in self.moments:
            self._note(REQUESTS)

    def end_other_work(self, moment: str) -> dict[str, HostMemory]:
        """Of work that is no test's, so its moment is given out and not kept."""
        before = self._last_heap
        self._note(moment)
        self._of_other_work = max(self._last_heap - before, 0)
        return {moment: self.moments.pop(moment)}

    def begin_close(self) -> None:
        self.begin_work()
        self._before_close = self._heap()

    def end_close(self) -> None:
        if self._before_close is not None:
            self._freed = self._before_close - self._heap()

    def note_closed(self) -> None:
        """Call once the test has let go of the instance, and of its results."""
        if CLOSE in self.moments or self._last is None:
            return
        left = self._note(CLOSE)
        # In a shared process this is the only total that has no library's one-time set-up in it.
        if not self._has_process and self._freed >= _SMALLEST_TOTAL:
            gained = (self._before_close or 0) - self._first_heap  # others' garbage is freed too
            left.held[FREED] = self._freed
            if self._is_comparable:  # the workload may have been reused in the baseline's run
                left.added[FREED] = min(self._freed, gained) - self._of_other_work

    def next_test(self, *, judged: bool = True) -> None:
        """Work that was not judged is a shared fixture's, and so is part of start-up."""
        if not judged and (work := self.moments.get(REQUESTS)):
            held, added = Counter(self._start_up), Counter(self.moments[START_UP].added)
            held.update(work.held)
            added.update(work.added)
            self._start_up.update(work.held if self._has_process else work.added)
            lines = work.lines | self.moments[START_UP].lines
            self.moments[START_UP] = HostMemory(dict(+held), dict(added), lines)
        self.moments = {name: each for name, each in self.moments.items() if name == START_UP}
        self._last, self._is_comparable = None, False

    def _of_others(self) -> Holdings:
        """The globals so far, save what the engine has made as it was imported and configured."""
        return Holdings({key: n for key, n in self._count({}).items() if not _is_engines(*key)})

    def _note(self, moment: str) -> HostMemory:
        before = self._last or Holdings()
        self._last = self._count({} if moment == CLOSE else self._roots())
        now = _by_holder(self._last)
        added = Counter(now)
        added.subtract(_by_holder(before))
        compiled, self._graphs = self._graphs != _graphs_compiled(), _graphs_compiled()
        if compiled:  # what that leaves depends on what the compiler's cache had
            added.pop(HEAP, None)
            self._is_comparable = False
        held = Counter(now)
        held.subtract(self._start_up)
        added = Counter({name: min(size, max(held[name], 0)) for name, size in added.items()})
        self.moments[moment] = memory = HostMemory(
            {name: size for name, size in held.items() if size >= _smallest(name)},
            {name: size for name, size in added.items() if abs(size) >= _smallest(name)},
            _lines(self._last - before),
        )
        return memory

    def _count(self, roots: Roots) -> Holdings:
        self._last_heap = heap = self._heap() - self._first_heap  # before the walk
        sizes = holdings(
            roots, lambda: apart_from(link.test_objects(), roots), _ENGINES, self._on_device
        )
        sizes[PINNED, None] = pinned_bytes()
        if self._has_process:
            sizes[HEAP, None] = heap
        return sizes

    def _heap(self) -> int:
        return heap_in_use(self._meter, with_objects=True)


def device_tensors(meter: Meter, engine: str) -> OnDevice:
    """Where CPU tensors stand in for the device's, only vLLM has some that are the host's."""
    if meter.tensor_device_type != "cpu":
        return ().__contains__
    if engine != "vllm":
        return lambda address: True
    from pytest_memprofile._meters.native import library as native

    return lambda address: native.library().mp_device_of(address) != native.HOST


def _is_engines(holder: str, origin: Origin | None) -> bool:
    """Made by its code, and not in an earlier test."""
    if origin is None:
        package = holder.removeprefix(GLOBAL).partition(".")[0]
        return package in _ENGINES and host_heap.tests_begun <= 1
    package = package_path(origin.site.frame.filename).partition("/")[0]
    return package in _ENGINES and origin.test in (0, host_heap.tests_begun)


def _by_holder(holdings: Holdings) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for (holder, _), size in holdings.items():
        sizes[holder] += size
    return sizes


def _lines(added: Holdings) -> dict[str, tuple[Change, ...]]:
    sizes: Counter[tuple[str, Place]] = Counter()
    for (holder, origin), size in added.items():
        if origin:
            sizes[holder, place_of(Site(origin.site.frame))] += size
    lines: dict[str, tuple[Change, ...]] = {}
    for (holder, place), size in sizes.most_common():
        if size >= _SMALLEST_HOLDER:
            change = Change(place.name, "grown", size, place.line, f"held by {holder}")
            lines[holder] = (*lines.get(holder, ()), change)
    return lines


def _smallest(name: str) -> int:
    return _SMALLEST_TOTAL if name in TOTALS else _SMALLEST_HOLDER


def _graphs_compiled() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))
