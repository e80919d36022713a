"""This module is `torch.npu`: devices, streams and memory figures, from the native meter."""

from __future__ import annotations  # `device_memory` may be the module that is importing torch

import contextlib
import functools
import sys
from types import SimpleNamespace
from typing import Any

import torch

from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._virtual import memory as device_memory
from pytest_memprofile._virtual.activation import active_spec
from pytest_memprofile._virtual.ascend import chips
from pytest_memprofile._virtual.ascend.streams import Event as Event
from pytest_memprofile._virtual.ascend.streams import Stream as Stream

config = SimpleNamespace(allow_internal_format=False)

_only_stream = Stream()


@functools.lru_cache(maxsize=1)
def _memory_of(spec: DeviceSpec) -> device_memory.DeviceMemory:
    return device_memory.DeviceMemory(spec)


def _memory() -> device_memory.DeviceMemory:
    return _memory_of(active_spec())


def _index(device: Any) -> int:
    if isinstance(device, str):
        device = torch.device(device)
    index = device.index if isinstance(device, torch.device) else device
    return current_device() if index is None else int(index)


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return _memory_of.cache_info().currsize > 0


def device_count() -> int:
    return active_spec().count


def current_device() -> int:
    return _memory().current_device_index()


def set_device(device: Any) -> None:
    _memory().set_device_index(_index(device))


def device(device: Any) -> contextlib.AbstractContextManager[None]:
    return _memory().device_index(_index(device))


def get_device_name(device_name: object = None) -> str:
    return active_spec().virtual_device().model


def get_device_properties(device_name: object = None) -> SimpleNamespace:
    return SimpleNamespace(name=get_device_name(), total_memory=active_spec().total_bytes)


def get_soc_version() -> int:
    return chips.soc_version()


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return chips.family() != "_310P"


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return _memory().get_memory_info(_index(device))


def memory_stats_as_nested_dict(device: Any = None) -> dict[str, Any]:
    if not is_initialized():
        return {}
    # Looked up at each call, as in torch_npu, because the NPU meter wraps these bindings.
    return dict(sys.modules["torch_npu._C"]._npu_memoryStats(_index(device)))


def reset_peak_memory_stats(device: Any = None) -> None:
    sys.modules["torch_npu._C"]._npu_resetPeakMemoryStats(_index(device))


def memory_stats(device: Any = None) -> dict[str, int]:
    return {
        f"{statistic}.{pool}.{field}": value
        for statistic, pools in memory_stats_as_nested_dict(device).items()
        for pool, fields in pools.items()
        for field, value in fields.items()
    }


def memory_allocated(device: Any = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.current", 0)


def max_memory_allocated(device: Any = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.peak", 0)


def memory_reserved(device: Any = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.current", 0)


def max_memory_reserved(device: Any = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.peak", 0)


def current_stream(device: object = None) -> Stream:
    return _only_stream


default_stream = current_stream


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def is_current_stream_capturing() -> bool:
    return False


def _is_in_bad_fork() -> bool:
    return False


def _nothing_to_do(*args: object, **kwargs: object) -> None:
    """Nothing is cached, queued or compiled, and random numbers come from the CPU's generator."""


empty_cache = synchronize = set_stream = set_compile_mode = _nothing_to_do
manual_seed = manual_seed_all = _nothing_to_do
