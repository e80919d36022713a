"""How much memory this machine can put behind a virtual device."""

import contextlib
from pathlib import Path

import psutil

from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_backing(spec: DeviceSpec) -> None:
    """Refuse a virtual device that could take the host down by filling up.

    A preset has its real device's size, which few hosts have. It is let through because its KV
    cache stays untouched, and the meter refuses anything else that the host cannot back.
    The stand-in CUDA driver leaves all but small tensors untouched.
    """
    if spec.driver == "cuda":
        return
    wanted, host = spec.total_bytes * spec.count, host_memory_bytes()
    if spec.kind == "virtual" and not spec.dry_run and not spec.preset and wanted > host:
        raise MemprofileError(
            f"this host has {format_size(host)} of memory and cannot back {format_size(wanted)} "
            "of virtual devices; ask for less, or add --memprofile-dry-run"
        )
