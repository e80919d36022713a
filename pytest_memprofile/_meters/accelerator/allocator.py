"""The names that the meter uses of a caching allocator like torch.cuda's."""

import abc
from collections.abc import Callable
from typing import Any

import torch

from pytest_memprofile._data.profile import Device
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError

Binding = tuple[Any, str]  # a compiled module, and the name of a function in it


class Allocator(abc.ABC):
    tensor_device_type: str
    description: str

    def __init__(self, spec: DeviceSpec, api: Any, bindings: Any, prefix: str) -> None:
        self.spec, self.api = spec, api
        # Every Python function that reads or resets a peak ends in one of these. We use the first.
        self.statistics_readers: list[Binding] = [
            (bindings, f"{prefix}_memoryStats"),
            (torch._C, "_accelerator_getDeviceStats"),
        ]
        self.peak_resetters: list[Binding] = [
            (bindings, f"{prefix}_resetPeakMemoryStats"),
            (torch._C, "_accelerator_resetPeakStats"),
        ]
        self.cache_emptiers: list[Binding] = [
            (bindings, f"{prefix}_emptyCache"),
            (torch._C, "_accelerator_emptyCache"),
        ]
        self.history_switches: list[Binding] = [(bindings, f"{prefix}_record_memory_history")]
        self._history_query: Binding = (bindings, f"{prefix}_isHistoryEnabled")
        self._context_query: Binding = (bindings, f"{prefix}_hasPrimaryContext")
        self._refusal_hook: Binding = (bindings, f"{prefix}_attach_out_of_memory_observer")

    def is_initialised(self) -> bool:
        return bool(self.api.is_initialized())

    def device_count(self) -> int:
        return int(self.api.device_count())

    def current_device(self) -> int:
        return int(self.api.current_device())

    def has_context(self, index: int) -> bool:
        return bool(getattr(*self._context_query)(index))

    def on_refusal(self, observer: Callable[[int, int], None]) -> None:
        """It is told the size and the free memory, just before the allocator raises."""
        getattr(*self._refusal_hook)(lambda _index, size, _total, free: observer(size, free))

    def describe(self, index: int) -> Device:
        if self.spec.is_virtual:
            return self.spec.virtual_device(index)
        _, total = self.api.mem_get_info(index)
        return Device(self.api.get_device_name(index), total, "hardware", index)

    def used_bytes(self, index: int) -> int:
        free, total = self.api.mem_get_info(index)
        return int(total - free)

    def empty_cache(self) -> None:
        self.api.empty_cache()

    def snapshot(self) -> Any:
        try:
            return self.api.memory._snapshot()
        except RuntimeError as error:
            raise MemprofileError(
                f"the device's allocator cannot list its blocks ({error}); "
                "unset whatever replaces torch's own, such as backend:cudaMallocAsync"
            ) from error

    def is_recording(self) -> bool:
        return bool(getattr(*self._history_query)())

    def record(self, events: int | None) -> None:
        """Forget the history, and keep this many events from now on. None stops recording."""
        self.api.memory._record_memory_history(
            "all" if events else None, context="alloc", stacks="python", max_entries=events or 1
        )

    def make_workspaces(self, index: int) -> None:
        """Allocate what the first operators would, and the process then keeps.

        That is the driver's kernels, and a workspace each for products with and without a bias.
        """
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            device = torch.device(self.tensor_device_type, index)
            matrix = torch.empty(16, 16, dtype=torch.float16, device=device)
            torch.addmm(matrix[0], matrix, torch.mm(matrix, matrix))

    def free_workspaces(self) -> None:  # noqa: B027  only cuBLAS keeps any
        """The next operator that needs one makes it again."""

    @abc.abstractmethod
    def before_initialisation(self) -> None:
        """Called while this process has no device yet."""

    @abc.abstractmethod
    def process_bytes(self, index: int, reserved: int) -> int | str:
        """This process's use of the device as the driver has it, or why the driver cannot say."""
