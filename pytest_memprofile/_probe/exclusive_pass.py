"""Lets one pass through the layers run alone, where several threads are making them.

The meter counts by instance and not by thread, so a pass beside another would show the other's
memory as growth. One pass of each stack is therefore made while the other threads wait at their
next layer. No wait outlasts a pause in that pass, so threads that need each other go on.
"""

import threading
import time
from collections.abc import Callable

_WAIT_SECONDS = 1.0
_QUIET_SECONDS = 0.02  # for threads that are between requests to reach their first layer
_ATTEMPTS = 3


class ExclusivePass:
    def __init__(self) -> None:
        self.has_overlap = False  # passes have overlapped in this phase
        self.thread: int | None = None  # that is running alone
        self.disturbances = 0  # a pass was alone if this did not change during it
        self._changed = threading.Condition()
        self._open: dict[int, int] = {}  # how many passes each thread is in
        self._waiting: set[int] = set()
        self._attempts: dict[str, int] = {}  # by stack
        self._progress = 0

    def begin_phase(self) -> None:
        with self._changed:
            self.has_overlap, self.thread = False, None
            self._open.clear()
            self._attempts.clear()
            self._changed.notify_all()

    def before_layer(self, thread: int) -> None:
        """Call while `thread` is set."""
        with self._changed:
            if self.thread == thread:
                self._progress += 1
            else:
                self._wait(thread)

    def begin_pass(self, thread: int, path: str, read: Callable[[], int]) -> int | None:
        """The mark to end the pass with. None if it will not be alone."""
        with self._changed:
            self._wait(thread)
            is_outermost = thread not in self._open
            self._open[thread] = self._open.get(thread, 0) + 1
            if len(self._open) > 1 and not self.has_overlap:
                self.has_overlap = True
                self.disturbances += 1
            if self.has_overlap and self.thread is None and is_outermost:
                self._try_alone(thread, path, read)
            return self.disturbances if self.thread == thread or not self.has_overlap else None

    def end_pass(self, thread: int, path: str, mark: int | None) -> bool:
        """Whether the pass was alone from start to end."""
        with self._changed:
            alone = mark == self.disturbances
            if (left := self._open.pop(thread, 1) - 1) > 0:
                self._open[thread] = left
            if self.thread == thread:
                if alone:
                    self._attempts[path] = _ATTEMPTS
                if not left:
                    self.thread = None
                    self._changed.notify_all()
            return alone

    def leave(self, thread: int) -> None:
        """The thread's request is over, though a pass may have stopped short of its last layer."""
        if thread in self._open:
            with self._changed:
                self._open.pop(thread, None)
                if self.thread == thread:
                    self._give_up()

    def _try_alone(self, thread: int, path: str, read: Callable[[], int]) -> None:
        if self._attempts.get(path, 0) >= _ATTEMPTS:
            return
        self._attempts[path] = self._attempts.get(path, 0) + 1
        self.thread, before = thread, None
        deadline = time.monotonic() + _WAIT_SECONDS
        while self.thread == thread:
            now = read(), len(self._waiting)
            if now == before and self._open.keys() <= {thread, *self._waiting}:
                return
            if time.monotonic() > deadline:
                self._give_up()
            before, self._progress = now, self._progress + 1
            self._changed.wait(_QUIET_SECONDS)

    def _wait(self, thread: int) -> None:
        if self.thread in (None, thread):
            return
        self.disturbances += 1  # it has been at work until now
        self._waiting.add(thread)
        try:
            while self.thread is not None:
                progress = self._progress
                if not self._changed.wait(_WAIT_SECONDS) and progress == self._progress:
                    self._give_up()
        finally:
            self._waiting.discard(thread)

    def _give_up(self) -> None:
        self.thread = None
        self.disturbances += 1
        self._changed.notify_all()
