"""An instance in a process of its own, as pytest's process sees it."""

import contextlib
import json
import os
import pickle
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import psutil

from pytest_memprofile._data.messages import InstanceTag
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import InstanceError, MemprofileError
from pytest_memprofile._processes import deaths, last_work
from pytest_memprofile._processes.child import SHOW_STACKS
from pytest_memprofile._processes.engine import Engine
from pytest_memprofile._processes.launchers import Launchers
from pytest_memprofile._processes.transport import Raised, pack

__tracebackhide__ = True  # a failing test shows its own frames and the engine's

_EXIT_SECONDS = 30
_WORKERS_EXIT_SECONDS = 5
_FAULT_LOG_BYTES = 6000


class SeparateProcess:
    is_local = False

    def __init__(
        self,
        tag: InstanceTag,
        env: Mapping[str, str],
        timeout: float,
        launchers: Launchers,
        phase: Callable[[], str | None],
    ) -> None:
        self._tag, self._env, self._timeout = tag, env, timeout
        self._launchers, self._phase = launchers, phase
        self._turn = threading.Lock()
        self._pids: list[int] = []  # the supervisor's and the instance's
        self.alive = False

    def start(self, engine: Engine, spec: DeviceSpec) -> None:
        packed_engine = self._pack(engine, "starting")
        self._control, their_control = Pipe()
        self._channel, their_channel = Pipe()
        self._fault_log = tempfile.TemporaryFile()  # noqa: SIM115  closed by end()
        self.alive = True
        env = {**os.environ, **self._env}
        # A driver may not survive a fork, so on hardware nothing is imported ahead of it.
        imports = engine.imports if spec.is_virtual else ()
        try:
            with their_control, their_channel:
                ends = [their_control.fileno(), their_channel.fileno(), self._fault_log.fileno()]
                self._launchers.launch(imports, env, [*ends, 1, 2])
            settings = {"cwd": str(Path.cwd()), "env": env}
            self._control.send_bytes(json.dumps(settings).encode())
            # Imports are not the instance's doing, so a short timeout does not cut them off.
            self._pids = json.loads(
                self._receive(self._control, "starting", max(self._timeout, 600))
            )
            self.send("starting", None, spec, self._tag, packed_engine)
        except BaseException:
            self.end(patient=False)
            raise

    def send(self, doing: str, function: Callable[..., Any] | None, *args: Any) -> Any:
        return self._exchange(doing, self._pack((function, args), doing), self._timeout)

    def do_last_work(self) -> None:
        doing = "being taken to its limits"
        request = self._pack((_do_last_work, ()), doing)
        self._exchange(doing, request, max(self._timeout, last_work.MOST_SECONDS))

    def _exchange(self, doing: str, request: bytes, timeout: float) -> Any:
        with self._turn:
            try:
                with contextlib.suppress(ConnectionError):  # the wait finds out why
                    self._channel.send_bytes(request)
                answer = self._receive(self._channel, doing, timeout)
            except BaseException:  # its answer, if one comes, would be taken for the next call's
                self.end(patient=False)
                raise
        result = pickle.loads(answer)
        if isinstance(result, Raised):
            raise result.rebuild(self._tag.name)
        return result

    def end(self, *, patient: bool) -> tuple[str, ...]:
        if not self.alive:
            return ()
        self.alive = False
        _hang_up(self._channel)
        try:
            return self._survivors() if patient else ()
        finally:
            _hang_up(self._control)  # the supervisor kills whatever is left
            self._fault_log.close()
            if self._pids:
                _wait_until(lambda: not _is_running(self._pids[0]), _EXIT_SECONDS)

    def _pack(self, value: object, doing: str) -> bytes:
        try:
            return pack(value)
        except Exception as error:
            raise MemprofileError(
                f"{self._tag.name} runs in its own process, and what it needs for {doing} "
                f'cannot be pickled ({error}); pass plain data, or use process="same"'
            ) from None

    def _receive(self, source: Connection, doing: str, timeout: float) -> bytes:
        # The supervisor too: the instance's workers may hold the channel open after its death.
        ready = wait({source, self._control}, timeout)
        if not ready:
            if self._pids:
                os.kill(self._pids[1], SHOW_STACKS)
                _wait_until(lambda: "\n" in self._said(), 2)
                time.sleep(0.1)
            raise self._failure(
                f"gave no answer in {timeout:g} s", doing, "raise `timeout` if it is only slow"
            )
        if source in ready:
            with contextlib.suppress(EOFError, ConnectionError):
                return source.recv_bytes()
        raise self._failure(*self._death(doing))

    def _death(self, doing: str) -> tuple[str, str, str]:
        status = None
        with contextlib.suppress(EOFError, ConnectionError):
            if self._control.poll(_EXIT_SECONDS):
                status = int(self._control.recv_bytes())
        advice = "its captured output may say why"
        if status is None:
            return "was lost", doing, advice
        if status == -signal.SIGKILL:
            advice = "the kernel does that when the host runs out of memory"
        return deaths.describe_status(status), doing, advice

    def _failure(self, what: str, doing: str, advice: str) -> InstanceError:
        phase = self._phase()
        where = f"{doing} (phase: {phase})" if phase else doing
        text = f"the process of {self._tag.name} {what} while {where}; {advice}\n{self._said()}"
        return InstanceError(text.rstrip())

    def _said(self) -> str:
        return os.pread(self._fault_log.fileno(), _FAULT_LOG_BYTES, 0).decode(errors="replace")

    def _survivors(self) -> tuple[str, ...]:
        # An instance that has workers left may itself wait for them for ever.
        _wait_until(lambda: not self._family(), _WORKERS_EXIT_SECONDS)
        if [process.pid for process in self._family()] == self._pids[1:]:
            self._control.poll(_EXIT_SECONDS)
        else:
            _wait_until(lambda: not self._family(), _WORKERS_EXIT_SECONDS)
        names = []
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                names.append(f"pid {process.pid}: {' '.join(process.cmdline())[:120]}")
        return tuple(names)

    def _family(self) -> list[psutil.Process]:
        try:
            family = psutil.Process(self._pids[0]).children(recursive=True)
        except psutil.Error:
            return []
        return [process for process in family if _is_running(process.pid)]


def _do_last_work(_: object) -> None:
    last_work.do_in_process()


def _hang_up(connection: Connection) -> None:
    """Closing is not enough: a fork of pytest, such as a DataLoader's worker, has a copy."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as copy:
        copy.shutdown(socket.SHUT_RDWR)
    connection.close()


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _wait_until(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(0.01)
