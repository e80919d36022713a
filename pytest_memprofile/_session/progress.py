"""Says which phase a long start-up is in, past pytest's capturing."""

import contextlib
import os
import threading
import time

from pytest_memprofile._data.messages import Reading
from pytest_memprofile._printable import log_line

_QUIET_SECONDS = 15.0


class Progress:
    def __init__(self, *, shown: bool) -> None:
        # Made while pytest is not capturing, so this is the real terminal.
        self._terminal = os.dup(2) if shown else None
        self._starting: dict[str, tuple[str, str, float]] = {}  # name, phase, since
        self._stop = threading.Event()
        self._ticker: threading.Thread | None = None

    def phase_of(self, engine_id: str) -> str | None:
        return self._starting[engine_id][1] if engine_id in self._starting else None

    def update(self, reading: Reading) -> None:
        if reading.profile.rank:
            return
        known = self._starting.get(reading.engine_id)
        if reading.starting:
            since = known[2] if known else time.monotonic()
            self._starting[reading.engine_id] = reading.profile.name, reading.starting, since
            if self._ticker is None and self._terminal is not None:
                self._ticker = threading.Thread(target=self._tick, name="memprofile", daemon=True)
                self._ticker.start()
        elif known and _is_over(reading):
            del self._starting[reading.engine_id]

    def forget_all(self) -> None:
        self._starting.clear()

    def close(self) -> None:
        self._stop.set()
        if self._ticker:
            self._ticker.join()
        if self._terminal is not None:
            os.close(self._terminal)

    def _tick(self) -> None:
        assert self._terminal is not None
        said: dict[str, str] = {}
        while not self._stop.wait(1):
            for engine_id, (name, phase, since) in list(self._starting.items()):
                waited = time.monotonic() - since
                if waited >= _QUIET_SECONDS and said.get(engine_id) != phase:
                    said[engine_id] = phase
                    line = log_line(f"memprofile: {name} is starting: {phase} ({waited:.0f} s)")
                    with contextlib.suppress(OSError):
                        os.write(self._terminal, f"\n{line}\n".encode())


def _is_over(reading: Reading) -> bool:
    profile = reading.profile
    last_phase = profile.phase("warm_up" if profile.is_engine else "load")
    return reading.closed or profile.raised is not None or last_phase is not None
