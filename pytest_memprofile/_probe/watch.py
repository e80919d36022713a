"""Measures a module that the test has built itself."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from pytest_memprofile._data.messages import Claim
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._probe.interception import around_forward
from pytest_memprofile._probe.recorder import Recorder
from pytest_memprofile._processes import link
from pytest_memprofile._simulation import execution_mode


@contextlib.contextmanager
def watching(spec: DeviceSpec, claim: Claim, module: object) -> Iterator[Recorder]:
    if not isinstance(module, nn.Module):
        raise MemprofileError(
            f"memprofile.watch takes a torch.nn.Module, not {type(module).__name__}; "
            "for other engines use memprofile.start"
        )
    recorder = Recorder(spec, claim, "watch")
    # Held until the test is judged, so that what the module keeps outlives the test's locals.
    recorder.roots = lambda: {"": module}
    with _on_device_of(module, recorder.meter.tensor_device_type), recorder.charged():
        recorder.bind()
    recorder.prove_meter()
    recorder.track({"": module}, adopt=True)
    recorder.on_change = link.connect(recorder)

    def request(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        recorder.note_input(args, kwargs)
        return recorder.call(forward, args, kwargs, arriving=1)

    # vLLM compiles whatever `forward` is, and must not find ours.
    intercept = vars(module).get("do_not_compile") is not False
    undo = around_forward(module, request) if intercept else None
    try:
        with recorder.charged(), execution_mode(spec):
            recorder.begin_requests()
            yield recorder
    finally:
        if undo:
            undo()
        with recorder.measuring("could not measure the watch"):
            recorder.stop_measuring()


def _on_device_of(module: nn.Module, device_type: str) -> contextlib.AbstractContextManager[Any]:
    devices = [tensor.device for tensor in (*module.parameters(), *module.buffers())]
    device = next((device for device in devices if device.type == device_type), None)
    if devices and device is None:
        raise MemprofileError(
            f"the module is on {devices[0]}, but this run measures {device_type}; "
            f'move it with .to("{device_type}"), or choose another --memprofile-device'
        )
    if device is None or device_type == "cpu":
        return contextlib.nullcontext()
    selected: contextlib.AbstractContextManager[Any] = getattr(torch, device_type).device(device)
    return selected
