"""The Python side of meter.cpp."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_char_p, c_int, c_int32, c_int64, c_void_p

from pytest_memprofile._data.sizes import KiB, MiB
from pytest_memprofile._devices.host import host_memory_bytes
from pytest_memprofile._devices.spec import MAX_VIRTUAL_DEVICES, DeviceSpec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.native.build import built_library
from pytest_memprofile._meters.protocol import Block
from pytest_memprofile._meters.sites import SiteTable

HOST = -1
NEVER = 2**63 - 1

# glibc maps blocks from this size up anyway, so mapping them ourselves costs no speed.
_MAP_FROM = 32 * MiB
DRY_RUN_MAP_FROM = 128 * KiB
_HOST_SHARE = 0.8  # the rest is left for Python, libraries and the system

_PerDevice = c_int64 * MAX_VIRTUAL_DEVICES


class Counters(ctypes.Structure):
    _fields_ = (
        *((name, _PerDevice) for name in ("live", "peak", "highest")),
        *((name, _PerDevice) for name in ("blocks", "blocks_ever", "bytes_ever")),
        *((name, c_int64) for name in ("trace_from", "own_device")),
        *((name, c_int64) for name in ("refused", "free_when_refused", "refused_site")),
        ("has_own_threads", c_int64),
    )


class _Block(ctypes.Structure):
    _fields_ = (
        ("address", c_void_p),
        *((name, c_int64) for name in ("size", "serial", "call")),
        ("account", c_void_p),
        *((name, c_int32) for name in ("device", "pool", "site", "generation")),
        *((name, c_bool) for name in ("mapped", "untouched", "asleep")),
    )


_SIGNATURES: dict[str, tuple[type | None, ...]] = {
    "mp_attach": (c_int, c_char_p, c_int64, c_int64, c_int64, ctypes.py_object),
    "mp_new_account": (c_void_p,),
    "mp_process_account": (c_void_p,),
    "mp_enter": (None, c_void_p, c_int),
    "mp_set_default": (c_void_p, c_void_p),
    "mp_begin_call": (None,),
    "mp_call_bytes": (c_int64, c_bool),
    "mp_give_up": (None, c_void_p, c_void_p),
    "mp_enter_like": (None, c_bool, c_int, c_int),
    "mp_exit": (None,),
    "mp_current_device": (c_int,),
    "mp_select_device": (None, c_int),
    "mp_take_peak": (c_int64, c_void_p, c_int),
    "mp_serial": (c_int64,),
    "mp_device_used": (c_int64, c_int),
    "mp_process_used": (c_int64, c_int),
    "mp_device_of": (c_int, c_void_p),
    "mp_host_bytes": (c_int64, c_bool),
    "mp_blocks": (c_int64, c_void_p, c_void_p, c_int64),
    "mp_take_peak_blocks": (c_int64, c_void_p, c_void_p, c_int64),
    "mp_take_largest_blocks": (c_int64, c_void_p, c_void_p, c_int64),
    "mp_set_asleep": (c_bool, c_int, c_bool),
}

sites = SiteTable()
_name_site = sites.number_of_caller  # the library borrows this reference
_attached: DeviceSpec | None = None


@functools.cache
def library() -> ctypes.PyDLL:
    path = built_library()
    try:
        loaded = ctypes.PyDLL(str(path))  # keeps the GIL: the calls are too short to hand it over
    except OSError as error:
        raise MemprofileError(f"cannot load the meter: {error}; delete {path} to rebuild") from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def attach(spec: DeviceSpec) -> ctypes.PyDLL:
    """Put this process on the virtual device, if it is not there yet."""
    global _attached
    if spec != _attached:
        assert spec.ledger is not None
        host_limit = NEVER if spec.dry_run else int(host_memory_bytes() * _HOST_SHARE)
        map_from = DRY_RUN_MAP_FROM if spec.dry_run else _MAP_FROM
        ledger = os.fsencode(spec.ledger)
        if error := library().mp_attach(ledger, spec.total_bytes, host_limit, map_from, _name_site):
            raise MemprofileError(
                f"cannot open the virtual device's ledger {spec.ledger}: {os.strerror(error)}; "
                "set TMPDIR to a folder with free space"
            )
        _attached = spec
    return library()


def process_counters() -> Counters:
    """All of this process's device memory, whoever owns it."""
    return Counters.from_address(library().mp_process_account())


@contextlib.contextmanager
def scope(*, on_host: bool = False, pool: int = -1, untouched: int = -1) -> Iterator[None]:
    """Change how the running owner's allocations are made.

    on_host    they are not device memory at all
    pool       they can be put to sleep by this number
    untouched  they read as zeros, and the host need not have room for them
    """
    library().mp_enter_like(on_host, pool, untouched)
    try:
        yield
    finally:
        library().mp_exit()


def list_blocks(lister: Callable[..., int], account: int | None) -> list[Block]:
    """Call a function that lists blocks, with a buffer that is large enough."""
    room = 256
    while True:
        buffer = (_Block * room)()
        count = lister(account, buffer, room)
        if count <= room:
            return [_block(listed) for listed in buffer[:count]]
        room = 2 * count


def _block(b: _Block) -> Block:
    site = sites.site(b.site)
    return Block(b.address, b.size, b.device, b.serial, site.line if site else None, b.asleep, site)
