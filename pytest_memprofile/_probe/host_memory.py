"""How much host memory this process has in use, and which instance's work made it grow."""

import ctypes
import functools
import sys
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


def host_bytes(meter: Meter) -> int:
    device_on_heap, device_in_all = meter.host_bytes_of_device()
    if heap := _heap_reader():
        return heap() - device_on_heap + sys.getallocatedblocks() * _SMALLEST_PYTHON_BLOCK
    return int(psutil.Process().memory_info().rss) - device_in_all


class HostShare:
    """Host memory has no owner tags, so growth goes to whichever instance ran last."""

    _running: "HostShare | None" = None
    _since = 0

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._bytes = 0

    def take_turn(self) -> None:
        if HostShare._running is not self:
            self._settle()
            HostShare._running = self

    def read(self) -> int:
        self._settle()
        return self._bytes

    def _settle(self) -> None:
        now = host_bytes(self._meter)
        if HostShare._running is not None:
            HostShare._running._bytes += now - HostShare._since
        HostShare._since = now
