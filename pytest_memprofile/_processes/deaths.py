"""Finds out how an engine's worker died, and what it was doing.

A dead process says nothing, and only its parent learns its status. So each worker has a file in the
run's folder, which names its current call, and which its parent renames on collecting it.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_memprofile._data.messages import PROBE_VARIABLE
from pytest_memprofile._patching import Function, wrapping

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGKILL)

_NOTE_BYTES = 200  # each note covers the last, since to truncate a file is slow
_RENAMING_SECONDS = 0.05
_PF_EXITING = 0x4


@dataclass(frozen=True)
class Death:
    pid: int
    status: int  # minus the signal, if one ended it
    doing: str  # empty between calls
    was_told_to_end: bool  # by another process of this run

    @property
    def is_fault(self) -> bool:
        """Tests end engines by signal, from a shell too, and some expect a start to fail."""
        if self.was_told_to_end or self.status > 0:
            return False
        return bool(self.doing) or -self.status not in ENDING_SIGNALS


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {int(each): each.name for each in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def watch_this_process() -> None:
    with contextlib.suppress(OSError):  # an engine may outlive the gate
        _file("worker", os.getpid()).touch()


def stop_watching_this_process() -> None:
    with contextlib.suppress(OSError):
        _file("worker", os.getpid()).unlink()


def note_doing(pid: int, doing: str) -> None:
    """Of a process that is not watched, nothing is noted."""
    with contextlib.suppress(OSError):
        file = os.open(_file("worker", pid), os.O_WRONLY)
        try:
            os.write(file, doing.encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES))
        finally:
            os.close(file)


def note_signal(reaches: Callable[[int], bool]) -> None:
    for pid in _watched():
        with contextlib.suppress(OSError):
            # vLLM also signals a process that it has just seen die.
            if pid != os.getpid() and reaches(pid) and _status_if_exiting(pid) is None:
                _file("signalled", pid).touch()


@wrapping("os", "waitpid")
def note_statuses(wait: Function, pid: int, options: int, /) -> tuple[int, int]:
    child, status = wait(pid, options)
    if child and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
        _note_end(child, os.waitstatus_to_exitcode(status))
    return child, status


def take() -> list[Death]:
    """Those since the last call, but for workers that had shut down or ended well."""
    for pid in _watched():
        if (status := _status_if_exiting(pid)) is not None:  # its parent has not looked yet
            _note_end(pid, status)
        elif not Path(f"/proc/{pid}").exists():
            time.sleep(_RENAMING_SECONDS)
            _file("worker", pid).unlink(missing_ok=True)  # an orphan, whose status nobody has
    deaths = []
    for file in sorted(_files("ended")):
        pid, status = map(int, file.name.split(".")[1:])
        doing, signalled = file.read_text("utf-8", "ignore").strip(), _file("signalled", pid)
        if status:
            deaths.append(Death(pid, status, doing, signalled.exists()))
        file.unlink()
        signalled.unlink(missing_ok=True)
    return deaths


def _note_end(pid: int, status: int) -> None:
    with contextlib.suppress(OSError):
        _file("worker", pid).rename(_file("ended", f"{pid}.{status}"))


def _status_if_exiting(pid: int) -> int | None:
    with contextlib.suppress(OSError, IndexError, ValueError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        flags, status = int(fields[6]), int(fields[49])  # 9 and 52 in proc_pid_stat(5)
        if flags & _PF_EXITING:
            return os.waitstatus_to_exitcode(status)
    return None


def _watched() -> list[int]:
    return [int(file.suffix[1:]) for file in _files("worker")]


def _files(kind: str) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        yield from _folder().glob(f"{kind}.*")


def _file(kind: str, name: object) -> Path:
    return _folder() / f"{kind}.{name}"


def _folder() -> Path:
    if not (address := os.environ.get(PROBE_VARIABLE)):
        raise FileNotFoundError("the probe is switched off")
    return Path(address).parent
