"""The Python side of host_sites.cpp."""

import ctypes
from typing import NamedTuple

from pytest_memprofile._data.sizes import KiB
from pytest_memprofile._devices import host_heap
from pytest_memprofile._meters.native.build import built_library
from pytest_memprofile._meters.sites import Site, never_compiled, site_of_caller

_SMALLEST = 4 * KiB  # each tensor from this size up costs a call to Python


class Origin(NamedTuple):
    site: Site
    test: int  # how many had begun in this process


_origins: list[Origin | None] = [None]
_numbers: dict[Origin | None, int] = {None: 0}
_library: ctypes.PyDLL | None = None


def follow() -> None:
    """From now on. What stays is made once as a rule, so there is no later chance to look."""
    global _library
    if _library is None:
        _library = ctypes.PyDLL(str(built_library("host_sites")))
        _library.mp_follow_host(ctypes.c_int64(_SMALLEST), ctypes.py_object(_number_of_caller))


def origin_of(address: int) -> Origin | None:
    """Of a live host tensor's storage."""
    return _origins[_library.mp_host_site(ctypes.c_void_p(address))] if _library else None


@never_compiled
def _number_of_caller() -> int:
    site = site_of_caller()
    origin = site and Origin(site, host_heap.tests_begun)
    if origin not in _numbers:
        _origins.append(origin)
        _numbers[origin] = len(_origins) - 1
    return _numbers[origin]
