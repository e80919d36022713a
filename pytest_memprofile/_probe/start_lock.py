"""Lets one engine at a time start on a device: concurrent start-ups skew each other's profiles."""

import fcntl
import hashlib
import os
import time
from pathlib import Path

from pytest_memprofile._backends import ACCELERATORS
from pytest_memprofile._data.messages import PROBE_VARIABLE

_WAIT_SECONDS = 600


class StartLock:
    def __init__(self) -> None:
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """False if the other start-up took so long that this one goes ahead regardless."""
        visible = [os.environ.get(kind.variable) for kind in ACCELERATORS.values()]
        devices = hashlib.sha256(repr(visible).encode())
        path = Path(os.environ[PROBE_VARIABLE]).with_name(f"start-{devices.hexdigest()[:8]}")
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        deadline = time.monotonic() + _WAIT_SECONDS
        while time.monotonic() < deadline:
            try:
                # Held by the process, so that a failed start never blocks the next one in it.
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                time.sleep(0.1)
            else:
                return True
        return False

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
