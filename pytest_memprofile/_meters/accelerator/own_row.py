"""Finds this process in a driver's list, which in a container may give the host's pids."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pytest_memprofile._data.sizes import MiB

_HOST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's PROC_PID_INIT_INO


@dataclass(frozen=True)
class Row:
    pid: int
    used_bytes: int | None
    container_pid: int | None = None


def in_pid_namespace() -> bool:
    try:
        return Path("/proc/self/ns/pid").stat().st_ino != _HOST_PID_NAMESPACE
    except OSError:
        return True


class OwnRow:
    def __init__(self, tool: str) -> None:
        self._tool = tool
        self._others: set[int] = set()
        self._listed_as: int | None = None
        self._looked_in: int | None = None  # a pid, since a forked child must look again

    def rule_out(self, list_pids: Callable[[], list[int]]) -> None:
        """Whoever is listed before this process has a device is someone else."""
        if in_pid_namespace() and self._looked_in != os.getpid():
            self._others, self._looked_in = set(list_pids()), os.getpid()

    def find(self, rows: list[Row], reserved: int, *, truncated: bool = False) -> int | str:
        """Our bytes, or why they are not known."""
        row = self._identify(rows, reserved, truncated)
        if row is None and truncated:
            return f"{self._tool} lists only {len(rows)} of the device's processes"
        if row is None:
            why = " under a pid that this container knows" if in_pid_namespace() else ""
            return f"{self._tool} does not list this process{why}"
        if not row.used_bytes:  # a process that has a context always holds something
            return f"{self._tool} gives no figure for this process"
        self._listed_as = row.pid
        return row.used_bytes

    def _identify(self, rows: list[Row], reserved: int, truncated: bool) -> Row | None:
        if self._listed_as is not None or not in_pid_namespace():
            return next((row for row in rows if row.pid == (self._listed_as or os.getpid())), None)
        rows = [row for row in rows if row.pid not in self._others]
        for row in rows:
            if (row.container_pid or row.pid) == os.getpid():
                return row
        # By elimination: we hold at least what torch has reserved, less npu-smi's rounding.
        possible = [
            row
            for row in rows
            if row.container_pid is None and (row.used_bytes or reserved) > reserved - MiB
        ]
        return possible[0] if len(possible) == 1 and not truncated else None
