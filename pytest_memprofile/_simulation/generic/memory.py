"""A device's memory functions, answered from the native meter."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._meters.native import library as native


class DeviceMemory:
    """What `torch.accelerator` reports on hardware: this process's bytes, and the device's."""

    def __init__(self, spec: DeviceSpec) -> None:
        self._spec = spec
        self._library = native.attach(spec)
        self._address = self._library.mp_process_account()
        self._counters = native.process_counters()

    def serve(self, namespace: object) -> None:
        for name in vars(DeviceMemory):
            if not name.startswith("_") and name != "serve":
                setattr(namespace, name, getattr(self, name))

    def _index(self, device: object = None) -> int:
        index = device.index if isinstance(device, torch.device) else device
        return index if isinstance(index, int) else self.current_device_index()

    def device_count(self) -> int:
        return self._spec.count

    def current_device_index(self) -> int:
        return max(int(self._library.mp_current_device()), 0)

    def set_device_index(self, device: object) -> None:
        index = self._index(device)
        if not 0 <= index < self._spec.count:
            raise RuntimeError(
                f"there is no virtual device {index}; ask for more of them, "
                f"as in --memprofile-device virtual:4GiBx{index + 1}"
            )
        self._library.mp_select_device(index)

    @contextlib.contextmanager
    def device_index(self, device: object) -> Iterator[None]:
        with native.scope():
            self.set_device_index(device)
            yield

    def memory_allocated(self, device: object = None) -> int:
        return int(self._counters.live[self._index(device)])

    def max_memory_allocated(self, device: object = None) -> int:
        return int(self._counters.peak[self._index(device)])

    # Nothing is cached, so all that is reserved is allocated.
    memory_reserved = memory_allocated
    max_memory_reserved = max_memory_allocated

    def memory_stats(self, device: object = None) -> dict[str, int]:
        now, peak = self.memory_allocated(device), self.max_memory_allocated(device)
        return {
            f"{statistic}_bytes.all.{field}": value
            for statistic in ("allocated", "requested", "reserved")
            for field, value in (("current", now), ("peak", peak))
        }

    def reset_peak_memory_stats(self, device: object = None) -> None:
        self._library.mp_take_peak(self._address, self._index(device))

    def get_memory_info(self, device: object = None) -> tuple[int, int]:
        used = self._library.mp_device_used(self._index(device))
        return self._spec.total_bytes - used, self._spec.total_bytes

    def empty_cache(self) -> None:
        """Nothing is cached."""

    def synchronize(self, device: object = None) -> None:
        """Every operator has finished when it returns."""


@contextlib.contextmanager
def untouched_zeros() -> Iterator[None]:
    """Make `torch.zeros` map fresh pages without writing them: for KV caches, which are huge."""
    zeros = torch.zeros

    def mapped_zeros(*args: Any, **kwargs: Any) -> torch.Tensor:
        if "out" in kwargs or kwargs.get("device") in (None, "cpu"):  # as vLLM asks for the host's
            return zeros(*args, **kwargs)
        with native.scope(untouched=True):
            return torch.empty(*args, **kwargs)

    torch.zeros = mapped_zeros
    try:
        yield
    finally:
        torch.zeros = zeros
