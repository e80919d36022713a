"""Keeps launchers ready, one for each environment that instances start in."""

import json
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_memprofile._data.messages import LIMITS_VARIABLE

_MOST_LAUNCHERS = 2  # each holds an imported vLLM
_CHANGES_WITH_EVERY_TEST = ("PYTEST_CURRENT_TEST", LIMITS_VARIABLE)

_Key = tuple[tuple[str, ...], str, frozenset[tuple[str, str]]]


class Launchers:
    def __init__(self) -> None:
        self._ready: dict[_Key, tuple[subprocess.Popen[bytes], socket.socket]] = {}

    def launch(self, imports: Sequence[str], env: Mapping[str, str], fds: Sequence[int]) -> None:
        """Have an instance forked. The environment and the path decide what is imported."""
        lasting = {name: v for name, v in env.items() if name not in _CHANGES_WITH_EVERY_TEST}
        path = json.dumps([str(Path(folder).absolute()) for folder in sys.path])
        key = tuple(imports), path, frozenset(lasting.items())
        if key in self._ready and self._ready[key][0].poll() is not None:
            self._stop(key)
        # Put back last, since the one that is first is the one to go.
        ready = self._ready.pop(key) if key in self._ready else _start([path, *imports], lasting)
        self._ready[key] = ready
        socket.send_fds(self._ready[key][1], [b"."], fds)
        if len(self._ready) > _MOST_LAUNCHERS:
            self._stop(next(iter(self._ready)))

    def close(self) -> None:
        for key in list(self._ready):
            self._stop(key)

    def _stop(self, key: _Key) -> None:
        process, requests = self._ready.pop(key)
        requests.close()
        process.kill()  # its instances have supervisors of their own
        process.wait()


def _start(
    arguments: Sequence[str], env: Mapping[str, str]
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.launcher", str(theirs.fileno()), *arguments],
            env=env,
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is pytest's to handle
        )
    return process, ours
