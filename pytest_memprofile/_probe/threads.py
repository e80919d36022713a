"""Charges an instance for the threads, pooled jobs and asyncio tasks that its code starts."""

import contextlib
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
_at_work: set[object] = set()  # a token for each thread that is running an instance's code


class _ThisThread(threading.local):
    owner: Recorder | None = None  # that started it
    is_submitting = False
    shield: contextlib.ExitStack | None = None


_this = _ThisThread()


def follow_threads(recorder: Recorder) -> None:
    _followed[recorder.layers] = weakref.ref(recorder)
    for patch in (_start, _submit, _wait, _create_task):
        patch.apply()


def shield_this_thread(recorder: Recorder) -> None:
    """Call as a test's thread leaves an instance.

    On the generic device, a thread that is charged to nobody works for whoever began last. That
    must not make the test's own tensors those of an instance whose thread is running.
    """
    if running.log is not None or not recorder.backend.computes_on_cpu:
        return
    if _at_work and _this.shield is None and threading.current_thread() is threading.main_thread():
        from pytest_memprofile._meters.native.library import scope

        _this.shield = contextlib.ExitStack()
        _this.shield.enter_context(scope(on_host=True))
    elif not _at_work and _this.shield is not None:
        _this.shield.close()
        _this.shield = None


def running_recorder() -> Recorder | None:
    reference = _followed.get(running.log) if running.log is not None else None
    return reference() if reference else None


def _charged(recorder: Recorder, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if recorder.closed or recorder.paused:
        return function(*args, **kwargs)
    if running.log is recorder.layers:  # a task, in a loop that the instance runs itself
        return function(*args, **kwargs)
    recorder.facts.indirect_work |= recorder.layers.phase == "requests"
    try:
        with recorder.charged(), recorder.backend.execution_mode():
            return function(*args, **kwargs)
    finally:
        shield_this_thread(recorder)


@wrapping("threading", "Thread.start")
def _start(original: Callable[..., Any], thread: threading.Thread) -> Any:
    recorder = running_recorder()
    if recorder is None or _this.is_submitting or thread.name.startswith("memprofile"):
        return original(thread)
    run, token, own = thread.run, object(), vars(thread).get("run")

    def charged_run() -> None:
        del vars(thread)["run"]
        if own:
            vars(thread)["run"] = own
        _this.owner = recorder
        try:
            _charged(recorder, run)
        finally:
            _at_work.discard(token)

    recorder.has_threads = True
    _at_work.add(token)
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
        future = original(pool, partial(_charged, recorder, job), *args, **kwargs)
    finally:
        _this.is_submitting = False
    _at_work.add(token := object())
    future.add_done_callback(lambda _: _at_work.discard(token))
    return future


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
