"""Has a dry run's engines fork their processes, so that each does not import vLLM again.

Forking is vLLM's own default. A process that has started the device cannot be forked, so it spawns.
"""

import contextlib
import gc
import multiprocessing
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any

from pytest_memprofile._backends.interface import Accelerator
from pytest_memprofile._collector import collector_paused
from pytest_memprofile._patching import Function, wrapping

_frozen_imports = 0  # objects
_cards: Accelerator | None = None


def install(cards: Accelerator) -> None:
    global _cards
    if _cards is None:
        os.register_at_fork(after_in_child=_prepare_child)
    _cards = cards
    for patch in (_fork_workers, _fork_in_place_of_spawn, _inspect_in_fork, _capturing):
        patch.apply_on_import()


def _prepare_child() -> None:
    global _frozen_imports
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
        if _can_fork():
            gc.freeze()  # none of it is on the device, and each collection would take seconds
            _frozen_imports = gc.get_freeze_count()


@wrapping("vllm.utils.gc_utils", "freeze_gc_for_cudagraph_capture", ">=0.35")
@contextlib.contextmanager
def _capturing(freeze: Function) -> Iterator[None]:
    """As vLLM's own, except that the imports stay frozen afterwards."""
    if not 0 < gc.get_freeze_count() <= _frozen_imports:
        with freeze():
            yield
        return
    gc.collect()
    with collector_paused():
        yield
    gc.collect()


def _can_fork() -> bool:
    return _cards is not None and not _cards.is_initialised()


@wrapping("vllm.utils.system_utils", "get_mp_context")
def _fork_workers(get_context: Function) -> Any:
    return multiprocessing.get_context("fork") if _can_fork() else get_context()


@wrapping("multiprocessing.context", "SpawnProcess._Popen")
def _fork_in_place_of_spawn(spawn: Function, process: Any) -> Any:
    """Tests spawn in case they have started the device."""
    if "vllm.platforms" in sys.modules and _can_fork():
        return multiprocessing.context.ForkProcess._Popen(process)
    return spawn(process)


@wrapping("vllm.model_executor.models.registry", "_run_in_subprocess")
def _inspect_in_fork(run_in_subprocess: Function, inspect: Function) -> Any:
    """vLLM imports a model's class in another process, to keep this one as it was."""
    if not _can_fork():
        return run_in_subprocess(inspect)
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            with os.fdopen(writing, "wb") as pipe:
                pipe.write(pickle.dumps(inspect()))
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return pickle.loads(answer) if answer else run_in_subprocess(inspect)  # which says what failed
