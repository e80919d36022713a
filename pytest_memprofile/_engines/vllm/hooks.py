"""Gets a probe into each vLLM worker, whatever its class, and into the parts that feed it."""

import contextlib
import os
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from pytest_memprofile._data.messages import Command, Reading
from pytest_memprofile._data.profile import Device, Profile
from pytest_memprofile._devices.spec import active_spec
from pytest_memprofile._engines.vllm import dying
from pytest_memprofile._engines.vllm.compile_cache import key_on_sources
from pytest_memprofile._engines.vllm.workload import ending
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._own_faults import logged
from pytest_memprofile._patching import Patch, when_imported, wrapping
from pytest_memprofile._processes import link

SUPPORTED = "docs/support.md lists the releases that it knows"


def hook_workers() -> None:
    # These import torch, as vLLM has by now.
    from pytest_memprofile._engines.vllm import waking
    from pytest_memprofile._meters import first_use

    first_use.watch()  # a worker's constructor comes before its probe
    _apply(_probe_each_worker)
    _apply(key_on_sources)
    for patch in (*_FOLLOW_REQUESTS, *ending.PATCHES, *dying.PATCHES, *waking.PATCHES):
        when_imported(patch.module, partial(_apply, patch))


def _apply(patch: Patch, _: object = None) -> None:
    try:
        patch.apply()
    except MemprofileError as error:
        _report(str(error))


@wrapping("vllm.v1.worker.worker_base", "WorkerWrapperBase.init_device")
def _probe_each_worker(init_device: Callable[[Any], None], wrapper: Any) -> None:
    with dying.watching_from_init():
        if link.is_switched_on():
            _attach(wrapper)
        init_device(wrapper)


def _before(module: str, method: str, event: Callable[[Any], Callable[[Any], None]]) -> Patch:
    """`event` picks a function of `serving`, which is imported late since it imports torch."""

    @wrapping(f"vllm.v1.engine.{module}", method)
    def patch(original: Callable[..., Any], part: Any, /, *args: Any, **kwargs: Any) -> Any:
        if link.is_switched_on() and not _problems:
            try:
                from pytest_memprofile._engines.vllm import serving

                event(serving)(part)
            except OSError:
                _problems.append("the gate has gone")  # an engine may outlive it
            except Exception as error:
                _problems.append(logged("the probe cannot follow this vLLM's requests", error))
                with contextlib.suppress(OSError):
                    _report(f"{_problems[0]}; {SUPPORTED}")
        return original(part, *args, **kwargs)

    return patch


_problems: list[str] = []
_FOLLOW_REQUESTS = (
    _before("llm_engine", "LLMEngine.add_request", lambda serving: serving.front_end_queues),
    _before("async_llm", "AsyncLLM._add_request", lambda serving: serving.front_end_queues),
    _before("async_llm", "AsyncLLM.shutdown", lambda serving: serving.ends),
    _before("output_processor", "OutputProcessor.process_outputs", lambda serving: serving.stepped),
    _before("core", "EngineCore.add_request", lambda serving: serving.core_queues),
    _before("core", "EngineCore.post_step", lambda serving: serving.stepped),
    _before("core", "EngineCore.shutdown", lambda serving: serving.ends),
)


def _attach(wrapper: Any) -> None:
    from pytest_memprofile._engines.vllm.probe import WorkerProbe

    try:
        WorkerProbe(wrapper.worker, active_spec())
    except AttributeError as error:
        _report(f"the probe does not recognise this vLLM's worker ({error}); {SUPPORTED}")
    except Exception as error:
        _report(logged("the probe could not start", error))


def _report(error: str) -> None:
    """vLLM only logs a plugin's failure, so the gate must be told."""
    if link.is_switched_on():
        link.connect(_Unmeasured(error))


class _Unmeasured:
    def __init__(self, error: str) -> None:
        device = Device("unknown", 0, "hardware")
        self._profile = Profile(
            name="vllm",
            pid=os.getpid(),
            device="unknown",
            device_info=device,
            engine="vllm",
            observed=True,
            errors=(error,),
        )
        self._id = uuid.uuid4().hex

    def ask(self, command: Command) -> Reading:
        return Reading(self._id, self._profile, active=True, closed=True)
