"""Connects a recorder to the gate, in this process or in another."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import msgspec

from pytest_memprofile._data.messages import HUB_VARIABLE, Command, Reading, Source

_REPORT_EVERY_SECONDS = 0.5  # at most this much is lost if the process is killed

OnChange = Callable[[bool], None]

# By the id of the process whose gate it is, so that a forked child does not take it for its own.
local_gate: dict[int, Callable[[Source], OnChange]] = {}


def is_switched_on() -> bool:
    return bool(os.environ.get(HUB_VARIABLE))


def connect(source: Source) -> OnChange:
    """Make the source known to the gate. Call the result when it changes, with True if urgent."""
    if register := local_gate.get(os.getpid()):
        return register(source)
    return _Remote(source).changed


class _Remote:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(os.environ[HUB_VARIABLE])
        self._sending = threading.Lock()
        self._unreported = threading.Event()
        self._send("peek")
        for work in (self._answer, self._report):
            threading.Thread(target=work, name="memprofile", daemon=True).start()

    def changed(self, urgent: bool) -> None:
        if urgent:
            self._send("peek")
        elif not self._unreported.is_set():
            self._unreported.set()

    def _answer(self) -> None:
        with contextlib.suppress(OSError):
            for line in self._socket.makefile("rb"):
                self._send(msgspec.json.decode(line, type=Command), is_answer=True)

    def _report(self) -> None:
        while self._unreported.wait():
            self._unreported.clear()
            self._send("peek")
            time.sleep(_REPORT_EVERY_SECONDS)

    def _send(self, command: Command, *, is_answer: bool = False) -> None:
        # An engine may outlive the gate, and must not notice.
        with self._sending, contextlib.suppress(OSError):
            reading: Reading = replace(self._source.ask(command), is_answer=is_answer)
            self._socket.sendall(msgspec.json.encode(reading) + b"\n", socket.MSG_NOSIGNAL)
