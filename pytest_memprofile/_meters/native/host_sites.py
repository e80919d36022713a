"""The Python side of host_sites.cpp."""

import ctypes

from pytest_memprofile._data.sizes import KiB
from pytest_memprofile._meters.native.build import built_library
from pytest_memprofile._meters.sites import Site, SiteTable

_SMALLEST = 4 * KiB  # each tensor from this size up costs a call to Python

_sites = SiteTable()
_name_site = _sites.number_of_caller  # the library borrows this reference
_library: ctypes.PyDLL | None = None


def follow() -> None:
    """From now on. What stays is made once as a rule, so there is no later chance to look."""
    global _library
    if _library is None:
        _library = ctypes.PyDLL(str(built_library("host_sites")))
        _library.mp_follow_host(ctypes.c_int64(_SMALLEST), ctypes.py_object(_name_site))


def site_of(address: int) -> Site | None:
    """Of a live host tensor's storage."""
    return _sites.site(_library.mp_host_site(ctypes.c_void_p(address))) if _library else None
