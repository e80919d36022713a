"""Charges an instance for the threads, pooled jobs and asyncio tasks that its code starts."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from pytest_memprofile._patching import wrapping
from pytest_memprofile._probe.layers import LayerLog, running
from pytest_memprofile._probe.recorder import Recorder
from pytest_memprofile._processes.steps import steps_of

__tracebackhide__ = True  # a failing test shows its own frames and the engine's

_followed: "weakref.WeakKeyDictionary[LayerLog, weakref.ref[Recorder]]" = (
    weakref.WeakKeyDictionary()
)


class _ThisThread(threading.local):
    owner: Recorder | None = None  # that started it
    is_submitting = False


_this = _ThisThread()


def follow_threads(recorder: Recorder) -> None:
    _followed[recorder.layers] = weakref.ref(recorder)
    recorder.account.expect_own_threads()
    for patch in (_start, _submit, _wait, _create_task):
        patch.apply()


def running_recorder() -> Recorder | None:
    reference = _followed.get(running.log) if running.log is not None else None
    return reference() if reference else None


def _charged(recorder: Recorder, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if recorder.closed or recorder.paused:
        return function(*args, **kwargs)
    if running.log is recorder.layers:  # a task, in a loop that the instance runs itself
        return function(*args, **kwargs)
    recorder.facts.indirect_work |= recorder.layers.phase == "requests"
    with recorder.charged(), recorder.backend.execution_mode():
        return function(*args, **kwargs)


@wrapping("threading", "Thread.start")
def _start(original: Callable[..., Any], thread: threading.Thread) -> Any:
    recorder = running_recorder()
    if recorder is None or _this.is_submitting or thread.name.startswith("memprofile"):
        return original(thread)
    run, own = thread.run, vars(thread).get("run")

    def charged_run() -> None:
        del vars(thread)["run"]
        if own:
            vars(thread)["run"] = own
        _this.owner = recorder
        _charged(recorder, run)

    recorder.has_threads = True
    vars(thread)["run"] = charged_run
    return original(thread)


@wrapping("concurrent.futures", "ThreadPoolExecutor.submit")
def _submit(
    original: Callable[..., Any], pool: Any, job: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A pool's threads may serve anyone, so its jobs are charged one by one."""
    recorder = running_recorder()
    if recorder is None:
        return original(pool, job, *args, **kwargs)
    recorder.has_threads = _this.is_submitting = True
    try:
        return original(pool, partial(_charged, recorder, job), *args, **kwargs)
    finally:
        _this.is_submitting = False


@wrapping("threading", "Condition.wait")
def _wait(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A device cannot tell threads apart, so one that waits for work gives up its turn."""
    recorder = _this.owner
    if recorder is None or running.log is not recorder.layers:
        return original(*args, **kwargs)
    recorder.exit(None)
    try:
        return original(*args, **kwargs)
    finally:
        recorder.enter()
        recorder.facts.indirect_work |= recorder.layers.phase == "requests"


@wrapping("asyncio", "BaseEventLoop.create_task")
def _create_task(original: Callable[..., Any], loop: Any, coro: Any, **options: Any) -> Any:
    recorder = running_recorder()
    if recorder is not None and hasattr(coro, "cr_frame"):
        coro = steps_of(coro, partial(_charged, recorder))
    return original(loop, coro, **options)
