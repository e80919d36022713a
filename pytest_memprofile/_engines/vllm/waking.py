"""Raises an error where vllm-ascend would abort: at a wake-up that the device has no room for.

Its extension throws a C++ exception that nothing catches, which would end the process.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._patching import Function, wrapping

__tracebackhide__ = True  # a failing test shows its own frames and the engine's

_ALLOCATOR = "vllm_ascend.device_allocator.camem"
_DEVICE, _SIZE = 0, 1  # in the allocator's handles

_waking = threading.local()


class NoRoomToWake(torch.OutOfMemoryError):
    def __init__(self, size_bytes: int, free_bytes: int) -> None:
        super().__init__(size_bytes, free_bytes)
        self.size_bytes, self.free_bytes = size_bytes, free_bytes

    def __str__(self) -> str:
        return (
            f"NPU out of memory. Waking up needs {format_size(self.size_bytes)}, and "
            f"{format_size(self.free_bytes)} is free. Outside the gate, vllm-ascend aborts here."
        )


@wrapping(_ALLOCATOR, "CaMemAllocator.wake_up")
def _wake_up(wake_up: Function, allocator: Any, tags: Sequence[str] | None = None) -> Any:
    never_sleeps = getattr(allocator, "sleep_persistent_tag", None)  # before `is_asleep`
    _waking.due = sum(
        data.handle[_SIZE]
        for data in allocator.pointer_to_data.values()
        if getattr(data, "is_asleep", data.tag != never_sleeps)
        if tags is None or data.tag in tags
    )
    try:
        return wake_up(allocator, tags)
    finally:
        _waking.due = 0


@wrapping(_ALLOCATOR, "create_and_map")
def _map_if_there_is_room(create_and_map: Function, handle: Sequence[int]) -> None:
    """Here the allocator has emptied torch's cache. If all does not fit, none of it wakes."""
    due = max(getattr(_waking, "due", 0), handle[_SIZE])
    free, _ = torch.get_device_module("npu").mem_get_info(handle[_DEVICE])
    if due > free:
        raise NoRoomToWake(due, free)
    create_and_map(handle)
    _waking.due = due - handle[_SIZE]


PATCHES = (_wake_up, _map_if_there_is_room)
