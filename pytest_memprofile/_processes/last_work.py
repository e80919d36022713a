"""Lets an engine do some last work for the gate, however the test goes on to end it.

Tests end servers and engine cores with a signal, and allow them a few seconds. So the work is done
before the signal is sent, while the sender waits.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from pytest_memprofile._data.messages import PROBE_VARIABLE
from pytest_memprofile._patching import Function, wrapping
from pytest_memprofile._processes import deaths

MOST_SECONDS = 1800.0

_READY_SECONDS = 45.0  # a test may be ending an engine because it hangs
_PREFIX = "last-work"
_YES, _NO = b"y", b"n"


class LastWork(Protocol):
    def is_ready(self) -> bool: ...

    def do(self, all_ready: bool) -> None:
        """`all_ready` is of its whole group. It is called once, in either case."""


class _Offer(NamedTuple):
    pid: int
    group: str  # engines that step together, and so work together
    group_size: int

    @property
    def name(self) -> str:
        return ".".join(map(str, (_PREFIX, *self)))


# Of the engines that run only when this process calls them, by process and engine id.
in_process: dict[tuple[int, str], Callable[[], None]] = {}


def do_in_process(engine_id: str | None = None) -> None:
    for (pid, its_id), work in reversed(list(in_process.items())):
        if pid == os.getpid() and engine_id in (None, its_id):
            work()


def do_everywhere() -> None:
    do_in_process()
    _ask(lambda _: True)


def offer(work: LastWork, group: str, group_size: int) -> None:
    """For an engine that has this process to itself."""
    name, listener = _Offer(os.getpid(), group, group_size).name, socket.socket(socket.AF_UNIX)
    with _address(name) as address:
        listener.bind(address)
    listener.listen()

    def answer() -> None:
        with listener, contextlib.suppress(OSError):
            connection, _ = listener.accept()
            with connection:
                connection.sendall(_YES if work.is_ready() else _NO)
                work.do(connection.recv(1) == _YES)
                _folder().joinpath(name).unlink()

    threading.Thread(target=answer, name="memprofile-last-work", daemon=True).start()


def precede_signals() -> None:
    _kill.apply()
    _kill_group.apply()
    deaths.note_statuses.apply()


def send_signals_at_once() -> None:
    os.environ.pop(PROBE_VARIABLE, None)


@wrapping("os", "kill")
def _kill(kill: Function, pid: int, number: int, /) -> Any:
    if number in deaths.ENDING_SIGNALS and pid > 0:
        _ask(lambda engine: pid in _lineage(engine) or engine in _lineage(pid))
        deaths.note_signal(lambda worker: pid in _lineage(worker))
    elif number in deaths.ENDING_SIGNALS and pid != -1:
        _before_ending_group(-pid)
    return kill(pid, number)


@wrapping("os", "killpg")
def _kill_group(kill: Function, group: int, number: int, /) -> Any:
    if number in deaths.ENDING_SIGNALS:
        _before_ending_group(group)
    return kill(group, number)


def _before_ending_group(group: int) -> None:
    def is_in_it(pid: int) -> bool:
        return os.getpgid(pid) == (group or os.getpgrp())

    _ask(is_in_it)
    deaths.note_signal(is_in_it)


def _lineage(pid: int) -> set[int]:
    import psutil

    try:
        return {pid, *(parent.pid for parent in psutil.Process(pid).parents())}
    except psutil.Error:
        return set()


def _ask(is_ending: Callable[[int], bool]) -> None:
    groups: dict[str, list[_Offer]] = {}
    for path in _folder().glob(f"{_PREFIX}.*") if os.environ.get(PROBE_VARIABLE) else ():
        _, pid, group, size = path.name.split(".")
        if Path("/proc", pid).exists():  # a later group may have a killed one's name
            groups.setdefault(group, []).append(_Offer(int(pid), group, int(size)))
    for offers in groups.values():
        with contextlib.suppress(OSError):  # it has ended by itself
            # An engine that ends its own processes is past working.
            is_own = any(each.pid in _lineage(os.getpid()) for each in offers)
            if not is_own and any(is_ending(each.pid) for each in offers):
                _ask_group(offers)


def _ask_group(offers: list[_Offer]) -> None:
    from filelock import FileLock

    # Each replica's front end may ask at once, and an engine answers only one.
    turn = FileLock(_folder() / f"{offers[0].group}.lock", timeout=MOST_SECONDS, is_singleton=True)
    with turn, contextlib.ExitStack() as stack:
        lines = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in offers]
        for line, each in zip(lines, offers, strict=True):
            line.settimeout(_READY_SECONDS)
            with _address(each.name) as address:
                line.connect(address)
        answers = [line.recv(1) for line in lines]
        all_ready = answers.count(_YES) == offers[0].group_size
        for line in lines:
            line.settimeout(MOST_SECONDS)
            line.sendall(_YES if all_ready else _NO)
        for line in lines:
            line.recv(1)  # it hangs up when it is done


def _folder() -> Path:
    return Path(os.environ[PROBE_VARIABLE]).parent


@contextlib.contextmanager
def _address(name: str) -> Iterator[str]:
    """Through a descriptor of the folder, since a socket's path must fit in 108 bytes."""
    folder = os.open(_folder(), os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{name}"
    finally:
        os.close(folder)
