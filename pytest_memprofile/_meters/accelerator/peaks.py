"""Shares the allocator's one set of peak counters between the meter and everyone else.

The meter resets the real counters whenever it likes. Others read them through wrappers that put
back what those resets took away, and the meter reads them just before anyone else resets them.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from pytest_memprofile._meters.accelerator.backend import Backend

Statistics = dict[str, Any]


class Levels(NamedTuple):
    requested: int = 0
    allocated: int = 0
    reserved: int = 0
    active: int = 0  # allocated, or freed and still waiting for another stream

    @property
    def in_use(self) -> int:
        """Requested, less what waits. The statistics have that only as rounded by the allocator."""
        return max(self.requested - (self.active - self.allocated), 0)


class Reading(NamedTuple):
    """One device's allocator, for the whole process."""

    now: Levels = Levels()
    peak: Levels = Levels()  # since the last reading that reset it
    allocations_ever: int = 0
    requested_ever: int = 0


class SharedPeaks:
    def __init__(
        self,
        backend: Backend,
        lock: threading.RLock,
        before_reset: Callable[[], None],
        before_use: Callable[[], None],
    ) -> None:
        self.real_statistics: Callable[[int], Statistics] = getattr(*backend.statistics_readers[0])
        self._real_reset: Callable[[int], None] = getattr(*backend.peak_resetters[0])
        self._lock = lock
        self._before_reset, self._before_use = before_reset, before_use
        self._taken: dict[int, Statistics] = {}  # by device: the peaks that our resets took away
        for bindings, wrapper in (
            (backend.statistics_readers, self._read_for_others),
            (backend.peak_resetters, self._reset_for_others),
            (backend.cache_emptiers, self._exclude_readers),
        ):
            for module, name in bindings:
                if real := getattr(module, name, None):
                    setattr(module, name, functools.partial(wrapper, real))

    def read(self, index: int, *, reset: bool) -> Reading:
        statistics = self.real_statistics(index)
        counters = [statistics[f"{name}_bytes"]["all"] for name in Levels._fields]
        now = Levels(*(counter["current"] for counter in counters))
        peak = Levels(*(counter["peak"] for counter in counters))
        if reset and peak != now:
            self._real_reset(index)
            _raise_peaks(statistics, self._taken.get(index))
            self._taken[index] = statistics
        allocations = statistics["allocation"]["all"]["allocated"]
        return Reading(now, peak, allocations, counters[0]["allocated"])

    def as_others_see(self, index: int) -> Statistics:
        return self._read_for_others(self.real_statistics, index)

    def put_back(self, index: int, seen: Statistics) -> None:
        """Make others see the peaks that they saw earlier."""
        self._real_reset(index)
        self._taken[index] = seen

    def _read_for_others(self, real: Callable[[int], Statistics], index: int) -> Statistics:
        with self._lock:
            self._before_use()
            statistics = real(index)
            _raise_peaks(statistics, self._taken.get(index))
            return statistics

    def _reset_for_others(self, real: Callable[[int], None], index: int) -> None:
        with self._lock:
            self._before_reset()
            real(index)
            self._taken.pop(index, None)

    def _exclude_readers(self, empty_cache: Callable[[], None]) -> None:
        # torch_npu lets go of the GIL while it holds the allocator's lock. A thread that then read
        # the statistics would wait for that lock with the GIL, and neither could go on.
        with self._lock:
            self._before_use()
            empty_cache()


def _raise_peaks(statistics: Statistics, earlier: Statistics | None) -> None:
    if not earlier:
        return
    if "peak" in statistics:
        statistics["peak"] = max(statistics["peak"], earlier["peak"])
        return
    for name, inner in statistics.items():
        if isinstance(inner, dict):
            _raise_peaks(inner, earlier.get(name))
