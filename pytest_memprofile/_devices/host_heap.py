"""How much of the host's heap this process uses, and how much of that earlier tests left."""

import ctypes
import functools
import sys
from collections.abc import Callable

from pytest_memprofile._data.sizes import MiB

_SMALLEST_PYTHON_BLOCK = 16
_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"

tests_begun = 0
_as_tests_began: list[int] = []  # the first, and the latest


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO_FIELDS.split())


@functools.cache
def heap_reader() -> Callable[[], int] | None:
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


def resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def python_object_bytes() -> int:
    """At least this much is in small objects, which bypass malloc. Takes about a millisecond."""
    return sys.getallocatedblocks() * _SMALLEST_PYTHON_BLOCK


def begin_test() -> None:
    global tests_begun
    tests_begun += 1
    _as_tests_began[1:] = [(heap_reader() or resident_bytes)()]


def left_by_earlier_tests() -> int:
    """The most that they can have put into caches which this test would otherwise fill."""
    return max(_as_tests_began[-1] - _as_tests_began[0], 0) if _as_tests_began else 0
