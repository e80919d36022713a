"""Reads the few counters of the allocator that the meter needs, after every layer and request.

torch builds a dictionary of some 150 figures for each reading. counters.cpp reads them in place,
and is used once it has agreed with that dictionary. So a machine with no compiler is only slower.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.native.build import built_library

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


class Counters:
    """Call everything with the meter's lock held."""

    def __init__(self, statistics: Callable[[int], Statistics], device_type: str) -> None:
        self._statistics, self._is_cuda = statistics, device_type == "cuda"
        self._numbers = (ctypes.c_int64 * 64)()
        self._native: ctypes.PyDLL | None = None
        self._has_compared = False
        self.in_use: Callable[[int], int] = lambda index: self.read(index)[0].now.in_use

    def read(self, index: int) -> tuple[Reading, Sequence[int] | None]:
        """With it come all of the allocator's other peaks, if those were cheap to read."""
        if self._native and (answer := self._read_natively(self._native, index)):
            return answer
        statistics = self._statistics(index)
        levels = [statistics[f"{name}_bytes"]["all"] for name in Levels._fields]
        reading = Reading(
            Levels(*(level["current"] for level in levels)),
            Levels(*(level["peak"] for level in levels)),
            statistics["allocation"]["all"]["allocated"],
            levels[0]["allocated"],
        )
        if reading.allocations_ever and not self._has_compared:
            self._has_compared = True
            self._adopt_if_it_agrees(reading, index)
        return reading, None

    def _adopt_if_it_agrees(self, reading: Reading, index: int) -> None:
        native = _library()
        if native and (answer := self._read_natively(native, index)) and answer[0] == reading:
            self._native = native
            self.in_use = functools.partial(native.mp_in_use, self._is_cuda)

    def _read_natively(self, native: ctypes.PyDLL, index: int) -> tuple[Reading, list[int]] | None:
        count = native.mp_counters(self._is_cuda, index, self._numbers)
        if not count:
            return None
        n = self._numbers[:count]
        return Reading(Levels(*n[:4]), Levels(*n[4:8]), n[8], n[9]), n[10:]


@functools.cache
def _library() -> ctypes.PyDLL | None:
    try:
        library = ctypes.PyDLL(str(built_library("counters")))
    except (MemprofileError, OSError):
        return None
    library.mp_in_use.restype = ctypes.c_int64
    return library
