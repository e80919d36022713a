"""Has a worker's death end the calls that wait for it, and notes which call it died in."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_memprofile._data.profile import PhaseName
from pytest_memprofile._engines.vllm import releases
from pytest_memprofile._patching import Function, wrapping
from pytest_memprofile._processes import deaths, link

__tracebackhide__ = True  # a failing test shows its own frames and the engine's

_POLL_SECONDS = 0.25
_LATEST_CALL = "_memprofile_latest_call"
_PHASES: dict[str, PhaseName] = {
    **releases.PHASE_METHODS,
    "extend_kv_cache": "kv_cache",
    **dict.fromkeys(("execute_model", "sample_tokens", *releases.OTHER_WORK), "requests"),
    **dict.fromkeys(("sleep", "discard", "wake_up"), "sleep"),
    **dict.fromkeys(releases.WEIGHT_UPDATES, "weight_update"),
}

_at_limits = threading.local()


@contextlib.contextmanager
def at_limits() -> Iterator[None]:
    """The calls made inside are the gate's, and not the test's."""
    _at_limits.now = True
    try:
        yield
    finally:
        _at_limits.now = False


@contextlib.contextmanager
def watching_from_init() -> Iterator[None]:
    """A worker's first two calls are made in its own process, and not through an executor."""
    _watch_this_process()
    deaths.note_doing(os.getpid(), _doing("init_device"))
    yield
    deaths.note_doing(os.getpid(), _doing("load_model"))


def _watch_this_process() -> None:
    if os.getpid() not in link.local_gate:
        deaths.watch_this_process()


def _doing(method: object) -> str:
    name = method if isinstance(method, str) else getattr(method, "__name__", "a function")
    if getattr(_at_limits, "now", False):
        return f"in {name}, as the gate took it to its limits"
    return f"in {name} (phase: {_PHASES[name]})" if name in _PHASES else f"in {name}"


@wrapping("vllm.v1.worker.worker_base", "WorkerWrapperBase.shutdown")
def _shut_down(shut_down: Function, wrapper: Any) -> None:
    deaths.note_doing(os.getpid(), _doing("shutdown"))
    shut_down(wrapper)
    deaths.stop_watching_this_process()  # its figures are final, however it goes on to exit


@wrapping("vllm.v1.executor.uniproc_executor", "UniProcExecutor.collective_rpc")
def _call_own_worker(call: Function, executor: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    _note([os.getpid()], _doing(method))
    result = call(executor, method, *args, **kwargs)
    _note([os.getpid()], "")
    return result


@wrapping("vllm.v1.executor.multiproc_executor", "MultiprocExecutor.collective_rpc")
def _call_workers(call: Function, executor: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    if executor.is_failed:
        return call(executor, method, *args, **kwargs)
    pids = [os.getpid(), *(worker.proc.pid for worker in executor.workers)]
    calls = vars(executor).setdefault(_LATEST_CALL, [0])
    if not calls[0]:
        _watch_this_process()  # the engine's core, which they cannot outlive
    calls[0] = number = calls[0] + 1

    def answered(future: Any = None) -> None:
        if calls[0] == number and not (future and future.exception()):
            _note(pids, "")

    _note(pids, _doing(method))
    result = call(executor, method, *args, **kwargs)
    if isinstance(result, concurrent.futures.Future):
        result.add_done_callback(answered)
    else:
        answered()
    return result


@wrapping("vllm.v1.executor.multiproc_executor", "MultiprocExecutor.shutdown")
def _shut_down_workers(shut_down: Function, executor: Any) -> None:
    deaths.stop_watching_this_process()
    shut_down(executor)


def _note(pids: Sequence[int], doing: str) -> None:
    for pid in pids:
        deaths.note_doing(pid, doing)


@wrapping("vllm.v1.engine.core_client", "MPClient.start_engine_core_monitor")
def _monitor(start: Function, client: Any) -> None:
    """vLLM's own monitor turns away later calls, and leaves those under way to wait for ever."""
    start(client)
    watched = weakref.ref(client), client.resources
    threading.Thread(target=_end_waits, args=watched, name="memprofile", daemon=True).start()


def _end_waits(reference: "weakref.ref[Any]", resources: Any) -> None:
    from vllm.v1.engine.exceptions import EngineDeadError

    while not resources.engine_dead:  # its finaliser sets this too
        time.sleep(_POLL_SECONDS)
    if (client := reference()) is None:
        return
    for future in list(client.utility_results.values()):
        if isinstance(future, asyncio.Future):
            with contextlib.suppress(RuntimeError):  # its loop has closed
                future.get_loop().call_soon_threadsafe(_fail, future, EngineDeadError())
        else:
            _fail(future, EngineDeadError())
    outputs = getattr(client, "outputs_queue", None)
    if outputs is not None and not isinstance(outputs, asyncio.Queue):  # vLLM ends that wait
        outputs.put_nowait(EngineDeadError())


def _fail(future: Any, error: Exception) -> None:
    with contextlib.suppress(asyncio.InvalidStateError, concurrent.futures.InvalidStateError):
        future.set_exception(error)


PATCHES = (_shut_down, _call_own_worker, _call_workers, _shut_down_workers, _monitor)
