"""Gets a probe into each vLLM worker, whatever its class."""

import os
import uuid
from collections.abc import Callable
from typing import Any

from pytest_memprofile._data.messages import Command, Reading
from pytest_memprofile._data.profile import Device, Profile
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._patching import wrapping
from pytest_memprofile._processes import link

SUPPORTED = "docs/support.md lists the releases that it knows"


def hook_workers() -> None:
    try:
        _probe_each_worker.apply()
    except MemprofileError as error:
        _report(str(error))


@wrapping("vllm.v1.worker.worker_base", "WorkerWrapperBase.init_device")
def _probe_each_worker(init_device: Callable[[Any], None], wrapper: Any) -> None:
    if link.is_switched_on():
        _attach(wrapper)
    init_device(wrapper)


def _attach(wrapper: Any) -> None:
    from pytest_memprofile._engines.vllm.probe import WorkerProbe

    try:
        WorkerProbe(wrapper.worker)
    except AttributeError as error:
        _report(f"the probe does not recognise this vLLM's worker ({error}); {SUPPORTED}")
    except Exception as error:
        _report(f"the probe could not start: {error}")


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
