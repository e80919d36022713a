"""Named locks that every process of the host shares.

Each is a POSIX lock on one byte of one empty file. The kernel drops such a lock however its holder
ends, and a child does not inherit it, not even through a fork.
"""

import fcntl
import functools
import hashlib
import os
import struct

from pytest_memprofile._errors import MemprofileError

FILE_VARIABLE = "MEMPROFILE_LEASE_FILE"
# Not under TMPDIR, which differs from run to run. All users share the file, as they share the
# devices; nothing is ever read from it or written to it.
_DEFAULT_FILE = "/tmp/memprofile.leases"
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


class HostLocks:
    def __init__(self) -> None:
        self._file = _open(os.environ.get(FILE_VARIABLE) or _DEFAULT_FILE)

    def take(self, name: str) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _offset(name))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def drop(self, name: str) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _offset(name))

    def holder(self, name: str) -> int | None:
        """The other process that holds it: 0 if that is outside our pid namespace."""
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, _offset(name), 1, 0)
        kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(self._file, fcntl.F_GETLK, question))
        return None if kind == fcntl.F_UNLCK else int(pid)


def _offset(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "big")


@functools.cache  # never closed: closing any descriptor of the file would drop all our locks
def _open(path: str) -> int:
    flags = os.O_RDWR | os.O_NOFOLLOW
    try:
        try:
            file = os.open(path, flags | os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            return os.open(path, flags)  # Linux refuses O_CREAT on another user's file in /tmp
        os.fchmod(file, 0o666)
    except OSError as error:
        raise MemprofileError(
            f"cannot open the device leases in {path}: {error.strerror}; "
            f"set {FILE_VARIABLE} to a file that every run on this host can write"
        ) from None
    return file
