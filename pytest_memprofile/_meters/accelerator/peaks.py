"""Shares the allocator's one set of peak counters between the meter and everyone else.

The meter resets the real counters whenever it likes. Others read them through wrappers that put
back what those resets took away, and the meter reads them just before anyone else resets them.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from operator import le

from pytest_memprofile._meters.accelerator.allocator import Allocator
from pytest_memprofile._meters.accelerator.counters import Counters, Reading, Statistics


class SharedPeaks:
    def __init__(
        self,
        allocator: Allocator,
        lock: threading.RLock,
        before_reset: Callable[[], None],
        before_use: Callable[[], None],
    ) -> None:
        self._real_statistics: Callable[[int], Statistics] = getattr(
            *allocator.statistics_readers[0]
        )
        self._real_reset: Callable[[int], None] = getattr(*allocator.peak_resetters[0])
        self.counters = Counters(self._real_statistics, allocator.tensor_device_type)
        self._lock = lock
        self._before_reset, self._before_use = before_reset, before_use
        self._taken: dict[int, Statistics] = {}  # by device: the peaks that our resets took away
        self._known: dict[int, Sequence[int]] = {}  # the same, as `Counters` lists them
        for bindings, wrapper in (
            (allocator.statistics_readers, self._read_for_others),
            (allocator.peak_resetters, self._reset_for_others),
            (allocator.cache_emptiers, self._exclude_readers),
        ):
            for module, name in bindings:
                if real := getattr(module, name, None):
                    setattr(module, name, functools.partial(wrapper, real))

    def read(self, index: int, *, reset: bool) -> Reading:
        reading, other_peaks = self.counters.read(index)
        if reset and reading.peak != reading.now:
            # A step like the last reaches no peak that has not been taken away before.
            known = self._known.get(index)
            if not (other_peaks and known and all(map(le, other_peaks, known))):
                statistics = self._real_statistics(index)
                _raise_peaks(statistics, self._taken.get(index))
                self._taken[index] = statistics
                self._known[index] = list(map(max, other_peaks or (), known or other_peaks or ()))
            self._real_reset(index)
        return reading

    def as_others_see(self, index: int) -> Statistics:
        return self._read_for_others(self._real_statistics, index)

    def put_back(self, index: int, seen: Statistics) -> None:
        """Make others see the peaks that they saw earlier."""
        self._real_reset(index)
        self._taken[index] = seen
        self._known.pop(index, None)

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
            self._known.pop(index, None)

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
