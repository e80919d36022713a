"""How much host memory this process has in use, and which instance's work made it grow."""

import ctypes
import functools
import sys
import tracemalloc
from collections.abc import Callable

import psutil

from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._meters.protocol import Meter

_SMALLEST_PYTHON_BLOCK = 16
_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO_FIELDS.split())


@functools.cache
def _heap_reader() -> Callable[[], int] | None:
    """glibc's count of bytes in use, unless another allocator has taken over malloc."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        return None
    libc.mallinfo2.restype = _Mallinfo

    def in_use() -> int:
        info = libc.mallinfo2()
        return int(info.uordblks + info.hblkhd)

    before = in_use()
    trial = bytes(MiB)
    return in_use if in_use() - before >= len(trial) // 2 else None


def python_object_bytes() -> int:
    """At least this much is in small objects, which bypass malloc. Takes about a millisecond."""
    return sys.getallocatedblocks() * _SMALLEST_PYTHON_BLOCK


class HostShare:
    """Host memory has no owner tags, so growth goes to whichever instance ran last."""

    _running: "HostShare | None" = None

    def __init__(self, meter: Meter | None = None) -> None:
        """There is no meter in a process that has no part in the device."""
        self._meter = meter
        self._bytes = self._since = 0
        self.counts_objects = False

    def take_turn(self) -> None:
        if HostShare._running is not self:
            self.read()
            HostShare._running, self._since = self, self._in_use()

    def count_objects(self) -> None:
        """Count small objects too from now on. That is slow, so it waits for a cause."""
        self.read()
        self.counts_objects = True
        self._since = self._in_use()

    def read(self) -> int:
        if running := HostShare._running:
            now = running._in_use()
            running._bytes += now - running._since
            running._since = now
        return self._bytes

    def _in_use(self) -> int:
        on_heap, in_all = self._meter.host_bytes_of_device() if self._meter else (0, 0)
        ours = tracemalloc.get_tracemalloc_memory() if tracemalloc.is_tracing() else 0
        if heap := _heap_reader():
            return heap() - on_heap - ours + (python_object_bytes() if self.counts_objects else 0)
        return int(psutil.Process().memory_info().rss) - in_all - ours
