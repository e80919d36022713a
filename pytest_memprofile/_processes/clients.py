"""The gate's end of its line to one probe."""

import contextlib
import queue
import socket
import threading
from collections.abc import Callable
from dataclasses import replace

import msgspec

from pytest_memprofile._data.messages import Command, Reading, Source
from pytest_memprofile._data.profile import Teardown, without_requests

_ANSWER_SECONDS = 120  # naming a leak's holder walks the whole heap
_EXIT_SECONDS = 20

OnReading = Callable[[Reading], None]


class LocalClient:
    def __init__(self, source: Source, on_reading: OnReading) -> None:
        self._source, self._on_reading = source, on_reading
        first = source.ask("peek")
        self.engine_id, self.role = first.engine_id, first.role

    @property
    def has_ended(self) -> bool:
        return self._source.ask("peek").closed

    @property
    def is_starting(self) -> bool:
        return is_starting(self._source.ask("peek"))

    def changed(self, urgent: bool) -> None:
        if urgent:
            self._on_reading(self._source.ask("peek"))

    def ask(self, command: Command) -> Reading | None:
        return self._source.ask(command)

    def disconnect(self) -> None:
        """There is no connection to close."""


class RemoteClient:
    """Keeps the last thing that the probe said, for when its process is gone."""

    def __init__(self, connection: socket.socket, on_reading: OnReading) -> None:
        connection.setblocking(True)
        self._connection, self._on_reading = connection, on_reading
        self._answers: queue.SimpleQueue[Reading | None] = queue.SimpleQueue()
        self._asking = threading.Lock()
        self._unanswered = 0
        self._has_reported, self._gone = threading.Event(), threading.Event()
        self._last: Reading | None = None
        self._final: Reading | None = None
        threading.Thread(target=self._listen, name="memprofile-probe", daemon=True).start()

    @property
    def engine_id(self) -> str | None:
        self._has_reported.wait(_ANSWER_SECONDS)  # a probe speaks as soon as it has connected
        return self._last.engine_id if self._last else None

    @property
    def role(self) -> str | None:
        self._has_reported.wait(_ANSWER_SECONDS)
        return self._last.role if self._last else None

    @property
    def has_ended(self) -> bool:
        return self._gone.is_set() or bool(self._last and self._last.closed)

    @property
    def is_starting(self) -> bool:
        return not self.has_ended and bool(self._last and is_starting(self._last))

    def ask(self, command: Command) -> Reading | None:
        with self._asking:
            if self._final:
                return self._final
            self._has_reported.wait(_ANSWER_SECONDS)
            last = self._last
            if last and last.closed and last.own_process and command in ("take", "discard"):
                if not self._gone.wait(_EXIT_SECONDS):
                    return _with_survivors(last, (f"pid {last.profile.pid}: its worker",))
            elif answer := self._exchange(command):
                if command in ("take", "discard"):
                    profile = without_requests(replace(answer.profile, first_test=False))
                    self._last = replace(answer, active=False, profile=profile)
                return answer
            return self._last and _after_the_end(self._last, gone=self._gone.is_set())

    def conclude(self) -> None:
        """Take the figures now, while the process is still there to give them."""
        self._final = self.ask("take")

    def add_survivors(self, survivors: tuple[str, ...]) -> None:
        if self._final and survivors:
            self._final = _with_survivors(self._final, survivors)

    def disconnect(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _exchange(self, command: Command) -> Reading | None:
        if self._gone.is_set():
            return None
        with contextlib.suppress(OSError):  # the listener sees the end too, and says so
            self._connection.sendall(msgspec.json.encode(command) + b"\n", socket.MSG_NOSIGNAL)
        self._unanswered += 1
        answer = None
        try:
            while self._unanswered:  # answers come in order, those that were given up on first
                if (answer := self._answers.get(timeout=_ANSWER_SECONDS)) is None:
                    return None
                self._unanswered -= 1
        except queue.Empty:
            return None
        return answer

    def _listen(self) -> None:
        try:
            with contextlib.suppress(OSError), self._connection.makefile("rb") as lines:
                for line in lines:
                    if line.endswith(b"\n"):  # else it was killed while sending
                        self._receive(msgspec.json.decode(line, type=Reading))
        finally:
            self._connection.close()
            self._gone.set()
            self._has_reported.set()
            self._answers.put(None)

    def _receive(self, reading: Reading) -> None:
        self._last = reading
        self._has_reported.set()
        self._on_reading(reading)
        if reading.is_answer:
            self._answers.put(reading)


ProbeClient = LocalClient | RemoteClient


def is_starting(reading: Reading) -> bool:
    profile = reading.profile
    last_phase = profile.phase("warm_up") if profile.is_engine else True
    return not (reading.closed or profile.raised) and bool(reading.starting or not last_phase)


def _with_survivors(reading: Reading, survivors: tuple[str, ...]) -> Reading:
    teardown = replace(reading.profile.teardown or Teardown(0), survivors=survivors)
    return replace(reading, profile=replace(reading.profile, teardown=teardown))


def _after_the_end(last: Reading, *, gone: bool) -> Reading:
    profile = last.profile
    if not gone:
        silence = f"its process did not answer the gate in {_ANSWER_SECONDS} s"
        profile = replace(profile, errors=(*profile.errors, silence))
    elif last.starting and not profile.raised:
        profile = replace(profile, raised=f"its process ended in the phase {last.starting}")
    elif last.closed and profile.teardown is None and not profile.raised:
        profile = replace(profile, teardown=Teardown(0))  # an ended process holds nothing
    return replace(
        last, profile=profile, closed=True, starting=None, active=last.active or not gone
    )
