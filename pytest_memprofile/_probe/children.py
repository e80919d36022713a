"""Measures the Python processes that an instance's code starts."""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from pytest_memprofile._backends import open_meter
from pytest_memprofile._data.messages import CHILD, PARENT_VARIABLE, Command, Reading
from pytest_memprofile._data.profile import Device, Profile
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._environment import changed_environment
from pytest_memprofile._patching import wrapping
from pytest_memprofile._probe.threads import running_recorder
from pytest_memprofile._probe.unowned import Unowned
from pytest_memprofile._processes import last_work, link

_own: "_Child | None" = None  # of this process, if it is such a child
_is_following = False


def follow_children() -> None:
    global _is_following
    if not _is_following:
        _is_following = True
        for patch in (_start_process, _open_process):
            patch.apply()
        os.register_at_fork(after_in_child=_after_fork)


def join_parent(spec: DeviceSpec, parent: str) -> None:
    global _own
    _own = None
    with contextlib.suppress(OSError):  # it may outlive the gate
        _own = link.unowned = _Child(spec, parent)
        _exit.apply()
        atexit.register(_own.end)
        follow_children()


def _after_fork() -> None:
    if recorder := running_recorder():
        join_parent(recorder.spec, recorder.tag.engine_id)
    elif _own and not _own.has_ended:
        join_parent(_own.spec, _own.parent)


def _as_a_child(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """One that is not a fork finds its parent in the environment."""
    recorder = running_recorder()
    with changed_environment({PARENT_VARIABLE: recorder.tag.engine_id} if recorder else {}):
        if recorder and kwargs.get("env") is not None:
            kwargs["env"] = {**kwargs["env"], PARENT_VARIABLE: recorder.tag.engine_id}
        return original(*args, **kwargs)


_start_process = wrapping("multiprocessing.process", "BaseProcess.start")(_as_a_child)
_open_process = wrapping("subprocess", "Popen.__init__")(_as_a_child)


@wrapping("os", "_exit")
def _exit(original: Callable[[int], NoReturn], status: int) -> None:
    """multiprocessing ends a fork this way, with no exit handlers."""
    try:
        if _own:
            _own.end()
    finally:
        original(status)


class _Child:
    def __init__(self, spec: DeviceSpec, parent: str) -> None:
        self.spec, self.parent, self._pid = spec, parent, os.getpid()
        self._memory: Unowned | None = Unowned(open_meter(spec), "its work", from_the_start=True)
        self._lock = threading.RLock()  # the gate asks from another thread
        self.has_ended = False
        self._on_change = link.connect(self)
        last_work.offer(self, f"{CHILD}{self._pid}".lstrip("/"), 1)

    def ask(self, command: Command) -> Reading:
        with self._lock:
            memory = self._memory
            work = memory.highest() if memory else None
            profile = Profile(
                name="",
                pid=self._pid,
                device="",
                device_info=Device("", 0, "hardware"),  # the gate gives it its parent's
                engine="child",
                peak_bytes=work.peak_bytes if work else 0,
                calls=(work,) if work else (),
                places=memory.places if memory else {},
                refusals=memory.refusals if memory else (),
            )
            if memory and command in ("take", "discard"):
                memory.begin_again()
        return Reading(f"{self.parent}{CHILD}{self._pid}", profile, True, self.has_ended)

    def end(self) -> None:
        if os.getpid() == self._pid and not self.has_ended:
            self.has_ended = True
            self._on_change(True)

    def is_ready(self) -> bool:
        return True

    def do(self, all_ready: bool) -> None:
        """A signal may be about to end this process."""
        self._on_change(True)

    def before_instance(self) -> None:
        """The process is an engine's worker, and is measured as that."""
        with self._lock:
            if self._memory:
                self._memory.close()
            self._memory = None
        self.end()

    def adopt(self, addresses: Collection[int]) -> None:
        """Only an instance adopts, and by then this measures nothing."""
