"""Measures a module that the test has built itself."""

import contextlib
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from pytest_memprofile._backends import backend_of
from pytest_memprofile._data.messages import InstanceTag
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._probe.interception import around_forward, around_module_method
from pytest_memprofile._probe.recorder import Recorder
from pytest_memprofile._probe.stacks import compiles_its_inside, find_stacks
from pytest_memprofile._processes import link


@contextlib.contextmanager
def watching(spec: DeviceSpec, tag: InstanceTag, module: object) -> Iterator[Recorder]:
    if not isinstance(module, nn.Module):
        raise MemprofileError(
            f"memprofile.watch takes a torch.nn.Module, not {type(module).__name__}; "
            "for other engines use memprofile.start"
        )
    recorder = Recorder(spec, tag, "watch")
    # Held until the test is judged, so that what the module keeps outlives the test's locals.
    recorder.roots = lambda: {"": module}
    with _on_device_of(module, recorder.meter.tensor_device_type), recorder.charged():
        recorder.bind()
    recorder.prove_meter()
    recorder.track({"": module})
    recorder.adopt(module, [module])
    recorder.on_change = link.connect(recorder)

    requests = _Requests(recorder)
    undo = [around_module_method(module, name, requests.method) for name in _own_methods(module)]
    # vLLM compiles whatever `forward` is, and must not find ours.
    if vars(module).get("do_not_compile") is not False:
        undo.append(around_forward(module, requests.forward))
    undo += [around_forward(part, requests.method) for part in _parts(module)]
    try:
        with recorder.charged(), backend_of(spec).execution_mode():
            recorder.begin_requests()
            yield recorder
    finally:
        while undo:
            undo.pop()()
        with recorder.measuring("could not measure the watch"):
            recorder.stop_measuring()


class _Requests(threading.local):
    """A call from outside the module is a request, and so is each further pass that it makes."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._inside = self._has_passed = False

    def method(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._inside:
            return function(*args, **kwargs)
        self._inside = True
        try:
            return self._recorder.call(function, args, kwargs, arriving=1)
        finally:
            self._inside = self._has_passed = False

    def forward(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._recorder.note_input(args, kwargs)
        is_further, self._has_passed = self._has_passed, True
        if is_further:
            return self._recorder.call(function, args, kwargs, arriving=1)
        return self.method(function, args, kwargs)


def _own_methods(module: nn.Module) -> list[str]:
    """The public methods that its class adds to torch's."""
    if compiles_its_inside(module) or isinstance(module, torch.jit.ScriptModule):
        return []
    return [
        name
        for name in dir(type(module))
        if not name.startswith("_") and not hasattr(nn.Module, name) and name not in vars(module)
        if isinstance(found := inspect.getattr_static(module, name), types.FunctionType)
        and not str(found.__module__).startswith("torch.")
        and not inspect.isasyncgenfunction(found)
    ]


def _parts(module: nn.Module) -> list[nn.Module]:
    """Its children that a test may call by themselves, such as an encoder. A layer is not one."""
    if compiles_its_inside(module) or isinstance(module, (nn.Sequential, torch.jit.ScriptModule)):
        return []
    stacks = (layout for layout in find_stacks(module) if len(layout.layers) > 1)
    layers = {id(layer) for layout in stacks for layer in layout.layers.values()}
    return [
        part
        for part in module.children()
        if id(part) not in layers and part._modules and not compiles_its_inside(part)
        if not isinstance(part, (nn.ModuleList, nn.ModuleDict))
    ]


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
