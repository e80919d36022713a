"""Puts Python's work in the driver's order, so that a captured graph repeats it at each replay."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import torch

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._simulation.ascend.library import WorkRunner, driver
from pytest_memprofile._simulation.refusals import refuse

_FAILURE = 500000  # ACL_ERROR_FAILURE
_numbers = itertools.count(1)
_waiting: dict[int, Callable[[], None]] = {}
_unread = False


@contextlib.contextmanager
def results_unread(unread: bool = True) -> Iterator[None]:
    """For passes whose results are thrown away, so that their arithmetic can be left out."""
    global _unread
    before, _unread = _unread, unread
    try:
        yield
    finally:
        _unread = before


def results_are_read() -> bool:
    """What a graph captures is read, when it is replayed."""
    return not _unread or work_waits()


def work_waits() -> bool:
    return bool(driver().memprofile_work_waits())


def enqueue(work: Callable[[], None]) -> None:
    if not work_waits():
        _do(work)
        return
    _connect()
    number = next(_numbers)
    _waiting[number] = work
    driver().memprofile_enqueue(number)
    while finished := driver().memprofile_finished_work():
        del _waiting[finished]


def _do(work: Callable[[], None]) -> None:
    # The caller's default device, autocast and autograd are for its own operators.
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.inference_mode():
        work()


def _run(number: int) -> int:
    try:
        _do(_waiting[number])
    except MemprofileError:
        return _FAILURE
    except Exception as error:
        refuse(f"the virtual NPU could not replay a graph ({error!r}); use a dry run")
        return _FAILURE
    return 0


_runner = WorkRunner(_run)  # the driver borrows it


@functools.cache
def _connect() -> None:
    driver().memprofile_set_python_runner(_runner)
