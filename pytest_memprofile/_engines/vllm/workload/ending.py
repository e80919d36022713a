"""Has each engine core run the workload just before it ends, whoever ends it."""

import os
import sys
import threading
import time
import weakref
from typing import Any

from pytest_memprofile._compiler import fingerprint
from pytest_memprofile._engines.vllm.releases import FIRST_ID
from pytest_memprofile._patching import Function, wrapping
from pytest_memprofile._processes import last_work, link

_CORE = "vllm.v1.engine.core"
_LAST_WORK = "_memprofile_last_work"
_SETTLING_SECONDS = 30  # replicas make some dozens of empty steps after the last request
_BUSY_SECONDS = 2  # for a busy core to end its step, and say why it gets no workload


@wrapping(_CORE, "EngineCore._initialize_kv_caches")
def _offer(initialise: Function, core: Any, *args: Any, **kwargs: Any) -> Any:
    """A core may load vLLM's plugins in its constructor, which is then too late to patch."""
    setattr(core, FIRST_ID, str(core.vllm_config.instance_id))
    result = initialise(core, *args, **kwargs)
    if link.limits_are_wanted():
        setattr(core, _LAST_WORK, _InOwnProcess(core) if _has_own_loop(core) else _InProcess(core))
    return result


def _has_own_loop(core: Any) -> bool:
    return hasattr(core, "run_busy_loop")


class _InProcess:
    def __init__(self, core: Any) -> None:
        tag = link.fixtures_tag()
        name = tag.engine_id if tag else str(id(core))
        self._core, self._key = weakref.ref(core), (os.getpid(), name)
        last_work.in_process[self._key] = self

    def __call__(self) -> None:
        core = self._core()
        is_due = last_work.in_process.pop(self._key, None) and self._key[0] == os.getpid()
        if is_due and hasattr(core, "step_fn") and link.is_switched_on():
            from pytest_memprofile._engines.vllm.workload.core import take_to_limits
            from pytest_memprofile._probe import layers

            # The collector may free one engine in the middle of another's step.
            is_busy = layers.running.log is not None
            take_to_limits(core, "it ended while another instance ran" if is_busy else None)


class _InOwnProcess:
    """It is asked from another thread, and works in the core's own loop."""

    def __init__(self, core: Any) -> None:
        self._core: Any = core
        self._done = threading.Event()
        self._obstacle: str | None = None
        parallel, group, size = core.vllm_config.parallel_config, str(os.getpid()), 1
        if hasattr(core, "_has_global_unfinished_reqs"):
            # Where they meet is all that replicas share if each has a front end of its own.
            group = f"{parallel.data_parallel_master_ip}:{parallel.data_parallel_master_port}"
            size = parallel.data_parallel_size
        last_work.offer(self, fingerprint((), group), size)

    def is_ready(self) -> bool:
        core, deadline = self._core, time.monotonic() + _SETTLING_SECONDS
        while hasattr(core, "step_fn") and not self._done.is_set() and time.monotonic() < deadline:
            if core.scheduler.has_unfinished_requests():
                self._obstacle = "it was ended while it had requests"
                break
            if not core.has_work():
                return True
            time.sleep(0.01)
        return False

    def do(self, all_ready: bool) -> None:
        if not all_ready:
            self._obstacle = self._obstacle or "its replicas were not all idle as it was ended"
        if hasattr(self._core, "step_fn"):
            self._core.input_queue.put_nowait((self, None))
            self._done.wait(None if all_ready else _BUSY_SECONDS)

    def run(self) -> None:
        from pytest_memprofile._engines.vllm.workload.core import take_to_limits

        try:
            take_to_limits(self._core, self._obstacle)
        finally:
            self._done.set()

    def __call__(self) -> None:
        self._done.set()  # its loop has ended


@wrapping(_CORE, "EngineCoreProc._handle_client_request")
def _handle_request(handle: Function, core: Any, kind: Any, request: Any) -> Any:
    return kind.run() if isinstance(kind, _InOwnProcess) else handle(core, kind, request)


def _before_it_ends(core: Any) -> None:
    if (work := getattr(core, _LAST_WORK, None)) and sys.exc_info()[0] is not KeyboardInterrupt:
        work()


@wrapping(_CORE, "EngineCore.shutdown")
def _before_shutdown(shut_down: Function, core: Any) -> None:
    _before_it_ends(core)
    shut_down(core)


@wrapping("vllm.v1.engine.llm_engine", "LLMEngine.__del__")
def _before_it_is_dropped(delete: Function, engine: Any) -> None:
    """Before 0.35, nothing shuts down a core that is dropped with its front end."""
    _before_it_ends(getattr(getattr(engine, "engine_core", None), "engine_core", None))
    delete(engine)


PATCHES = (_offer, _handle_request, _before_shutdown, _before_it_is_dropped)
