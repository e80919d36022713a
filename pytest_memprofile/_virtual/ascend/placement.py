"""Lets torch accept the device "npu". Its tensors are CPU tensors that the meter counts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.utils import _device

from pytest_memprofile._meters.native import library as native
from pytest_memprofile._virtual.ascend import runtime

_LIKE = ("empty", "full", "ones", "rand", "randint", "randn", "zeros")
_NEW = ("empty", "empty_strided", "full", "ones", "tensor", "zeros")

Function = Callable[..., Any]
_to = torch.Tensor.to


def install() -> None:
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", runtime)
    # `with torch.device(...)` knows the factories by identity, and this call makes it remember.
    factories: set[Any] = _device._device_constructors()
    known = {getattr(factory, "__name__", ""): factory for factory in factories if factory}
    names = [name for name, factory in known.items() if getattr(torch, name, None) is factory]
    for name in [*names, *(f"{name}_like" for name in _LIKE)]:
        factory = getattr(torch, name)
        setattr(torch, name, _placing(factory))
        if builtin := _find_builtin(factory):  # so that TorchScript still compiles calls to it
            _register_builtin(getattr(torch, name), builtin)
    for name in _NEW:
        setattr(torch.Tensor, f"new_{name}", _placing(getattr(torch.Tensor, f"new_{name}")))
    for method in (to, cpu, npu, pin_memory):
        setattr(torch.Tensor, method.__name__, method)
    torch.Generator = Generator  # type: ignore[misc]
    _default_to_cpu_for_npu()
    _register_npu_kernels_for_cpu()


def _as_npu(device: Any) -> torch.device | None:
    if isinstance(device, str | int) and not isinstance(device, bool):
        device = torch.device(device)
    return device if isinstance(device, torch.device) and device.type == "npu" else None


def _is_host(device: object) -> bool:
    """An NPU tensor's own device reads as torch.device("cpu"), so only the word means the host."""
    return isinstance(device, str) and device == "cpu"


def _placing(factory: Function) -> Function:
    @functools.wraps(factory)
    def place(*args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("pin_memory", False) or _is_host(kwargs.get("device")):
            with native.scope(on_host=True):
                return factory(*args, **kwargs)
        if device := _as_npu(kwargs.get("device")):
            with runtime.device(device):
                return factory(*args, **{**kwargs, "device": "cpu"})
        return factory(*args, **kwargs)

    return place


def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    target = args[0] if args else kwargs.get("device")
    device = _as_npu(target)
    if device is None and not _is_host(target):
        return _to(tensor, *args, **kwargs)
    if args:
        args = ("cpu", *args[1:])
    else:
        kwargs["device"] = "cpu"
    with runtime.device(device) if device else native.scope(on_host=True):
        moved = _to(tensor, *args, **kwargs)
        return moved if _holder(moved) == native.library().mp_current_device() else moved.clone()


def _holder(tensor: torch.Tensor) -> int:
    """The index of the device that holds the tensor, or `native.HOST`."""
    return int(native.library().mp_device_of(tensor.untyped_storage().data_ptr()))


def cpu(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    return to(tensor, "cpu", **options)


def npu(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False) -> torch.Tensor:
    return to(tensor, "npu" if device is None else device)


def pin_memory(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    with native.scope(on_host=True):
        return tensor.clone()


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator("cpu" if _as_npu(device) else device)


def _default_to_cpu_for_npu() -> None:
    initialise = _device.DeviceContext.__init__

    def __init__(context: Any, device: Any) -> None:
        initialise(context, "cpu" if _as_npu(device) else device)

    _device.DeviceContext.__init__ = __init__  # type: ignore[assignment]


def _register_npu_kernels_for_cpu() -> None:
    """vLLM and vllm-ascend register their Python operators for the NPU's dispatch key alone."""
    register = torch.library.Library.impl

    @functools.wraps(register)
    def impl(library: Any, op_name: Any, fn: Function, dispatch_key: str = "", **rest: Any) -> None:
        if dispatch_key == "PrivateUse1" and library.ns == "vllm":
            dispatch_key = "CPU"
        register(library, op_name, fn, dispatch_key, **rest)

    torch.library.Library.impl = impl  # type: ignore[assignment]
