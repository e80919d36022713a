"""Connects a recorder to the gate, in this process or in another."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol

import msgspec

from pytest_memprofile._data.messages import (
    LIMITS_VARIABLE,
    PROBE_VARIABLE,
    TAG_VARIABLE,
    Command,
    InstanceTag,
    Reading,
    Source,
)

_REPORT_EVERY_SECONDS = 0.5  # at most this much is lost if the process is killed
_ANSWER_WAIT_SECONDS = 5.0  # an instance's own thread may never rest, and the gate needs an answer

OnChange = Callable[[bool], None]

# By the id of the process whose gate it is, so that a forked child does not take it for its own.
local_gate: dict[int, Callable[[Source], OnChange]] = {}

# The running test's fixtures, by name. What they alone hold is the test's, and no leak.
test_objects: Callable[[], dict[str, object]] = dict


class DefaultOwner(Protocol):
    """Has what this process allocates outside any instance: the test, or an instance's child."""

    def before_instance(self) -> None: ...

    def adopt(self, addresses: Collection[int]) -> None:
        """An instance counts the blocks at these addresses from now on."""


unowned: DefaultOwner | None = None
# Those from which the running test has called an instance. How far their work overlaps is chance.
calling_threads: set[int] = set()


def is_switched_on() -> bool:
    return bool(os.environ.get(PROBE_VARIABLE))


def limits_are_wanted() -> bool:
    return is_switched_on() and os.environ.get(LIMITS_VARIABLE) == "1"


def fixtures_tag() -> InstanceTag | None:
    """Of the engine that is starting. None if the test started it without the fixture."""
    tag = os.environ.get(TAG_VARIABLE)
    return msgspec.json.decode(tag, type=InstanceTag) if tag else None


def connect(source: Source) -> OnChange:
    """Make the source known to the gate. Call the result when it changes, with True if urgent."""
    if register := local_gate.get(os.getpid()):
        return register(source)
    return _Remote(source).changed


class Work:
    """Keeps the probe's own threads from the allocator while an instance is at work.

    torch_npu can release the GIL under its allocator's lock. A thread that then asked for the
    allocator's statistics would wait for that lock with the GIL held, and neither could go on.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._depths: dict[int, int] = {}  # by thread
        self._readers: set[int] = set()

    def begin(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            # Work that follows on work leaves a reader no gap, so it gives way.
            while self._readers and not self._depths and thread not in self._readers:
                self._changed.wait()
            self._depths[thread] = self._depths.get(thread, 0) + 1

    def end(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            if (depth := self._depths.pop(thread, 1) - 1) > 0:
                self._depths[thread] = depth
            elif self._readers:
                self._changed.notify_all()

    @contextlib.contextmanager
    def held_off(self, patience: float | None) -> Iterator[None]:
        """Wait for a gap in the work, and keep it open."""
        thread = threading.get_ident()
        try:
            with self._changed:
                self._readers.add(thread)
                self._changed.wait_for(lambda: not self._depths, patience)
            yield
        finally:
            with self._changed:
                self._readers.discard(thread)
                self._changed.notify_all()


work = Work()
os.register_at_fork(after_in_child=partial(Work.__init__, work))


class _Remote:
    def __init__(self, source: Source) -> None:
        self._source, self._pid = source, os.getpid()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(os.environ[PROBE_VARIABLE])
        self._sending = threading.Lock()
        self._unreported = threading.Event()
        self._send("peek")
        for loop in (self._answer, self._report):
            threading.Thread(target=loop, name="memprofile", daemon=True).start()

    def changed(self, urgent: bool) -> None:
        if not urgent:
            if not self._unreported.is_set():
                self._unreported.set()
        elif os.getpid() == self._pid:  # a fork has the socket too, but is not the instance
            self._send("peek")

    def _answer(self) -> None:
        with contextlib.suppress(OSError):
            for line in self._socket.makefile("rb"):
                with work.held_off(_ANSWER_WAIT_SECONDS):
                    self._send(msgspec.json.decode(line, type=Command), is_answer=True)

    def _report(self) -> None:
        while self._unreported.wait():
            with work.held_off(None):
                self._unreported.clear()
                self._send("peek")
            time.sleep(_REPORT_EVERY_SECONDS)

    def _send(self, command: Command, *, is_answer: bool = False) -> None:
        # An engine may outlive the gate, and must not notice.
        with self._sending, contextlib.suppress(OSError):
            reading: Reading = replace(self._source.ask(command), is_answer=is_answer)
            self._socket.sendall(msgspec.json.encode(reading) + b"\n", socket.MSG_NOSIGNAL)
