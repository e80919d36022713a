"""Stops a virtual device before it touches more memory than the host can spare."""

import functools
import os

import psutil

from pytest_memprofile._data.sizes import MiB, format_size, parse_size
from pytest_memprofile._devices.host import host_memory_bytes
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._simulation.refusals import refuse

LIMIT_VARIABLE = "MEMPROFILE_DRY_RUN_HOST_LIMIT"
_LOOK_EVERY = 16 * MiB  # asking the kernel costs more than most operators do
_KEPT_FREE = 0.1  # of the host, for Python, libraries and the system


class HostGuard:
    def __init__(self, limit: int) -> None:
        self._process = psutil.Process()
        self._limit = limit
        self._ceiling = self._process.memory_info().rss + limit
        self._unseen = 0

    def admit(self, operator: object, size: int) -> None:
        """Call before an operator that really runs, with the most that it can write."""
        self._unseen += size
        if self._unseen < _LOOK_EVERY:
            return
        self._unseen = 0
        room = self._ceiling - self._process.memory_info().rss
        if size > room:
            raise MemprofileError(
                f"the dry run stopped at {operator}: it cannot be run on shapes alone and may "
                f"touch {format_size(size)} of host memory, where {format_size(max(room, 0))} "
                f"of the dry run's {format_size(self._limit)} are left. Use smaller inputs or a "
                f"real device, or raise the limit with {LIMIT_VARIABLE}"
            )


def host_guard() -> HostGuard:
    return _guard_of(os.getpid(), os.environ.get(LIMIT_VARIABLE))


@functools.lru_cache(maxsize=1)
def _guard_of(pid: int, stated: str | None) -> HostGuard:
    if not stated:
        return HostGuard(min(psutil.virtual_memory().available, host_memory_bytes()) // 2)
    try:
        return HostGuard(parse_size(stated))
    except MemprofileError as error:
        raise MemprofileError(f"{LIMIT_VARIABLE}: {error}") from None


_written = 0


def require_host_memory(operator: str, size: int) -> None:
    """Call before a virtual device's memory is written, and so comes to cost the host."""
    global _written
    _written += size
    if _written < _LOOK_EVERY:
        return
    _written = 0
    host = host_memory_bytes()
    room = min(psutil.virtual_memory().available, host - psutil.Process().memory_info().rss)
    if size > room - host * _KEPT_FREE:
        raise refuse(
            f"this host has {format_size(max(room, 0))} of memory left, too little for {operator} "
            f"to write {format_size(size)} more of the virtual device; add --memprofile-dry-run"
        )
