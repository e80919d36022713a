"""Every name of torch.cuda and torch_npu that the meter uses."""

import abc
import importlib
import os
from collections.abc import Callable
from typing import Any

import torch

from pytest_memprofile._data.profile import Device
from pytest_memprofile._devices import npu_smi, nvml
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._devices.visible import VARIABLES, visible_npu_numbers
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.accelerator.own_row import OwnRow, Row

Binding = tuple[Any, str]  # a compiled module, and the name of a function in it


class Backend(abc.ABC):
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
        if self.spec.kind == "virtual":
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

    @abc.abstractmethod
    def before_initialisation(self) -> None:
        """Called while this process has no device yet."""

    @abc.abstractmethod
    def process_bytes(self, index: int, reserved: int) -> int | str:
        """This process's use of the device as the driver has it, or why the driver cannot say."""


class CudaBackend(Backend):
    tensor_device_type = "cuda"
    description = "torch.cuda's allocator statistics, and NVML"

    def __init__(self, spec: DeviceSpec) -> None:
        if not hasattr(torch._C, "_cuda_memoryStats") or torch.version.hip:
            raise MemprofileError(f"torch {torch.__version__} is not a CUDA build; install one")
        super().__init__(spec, torch.cuda, torch._C, "_cuda")
        self.history_switches.append((torch._C, "_cuda_record_memory_history_legacy"))
        self._own_row = OwnRow("NVML")

    def device_count(self) -> int:
        # torch.cuda's count follows CUDA_VISIBLE_DEVICES even after the runtime has read it.
        return int(torch._C._cuda_getDeviceCount())

    def record(self, events: int | None) -> None:
        self.api.memory._record_memory_history(
            "all" if events else None,
            context="alloc",
            stacks="python",
            max_entries=events or 1,
            clear_history=True,
        )

    def before_initialisation(self) -> None:
        self._own_row.rule_out(
            lambda: [pid for gpu in nvml.gpu_uuids() for pid, _ in nvml.gpu_processes(gpu) or ()]
        )

    def process_bytes(self, index: int, reserved: int) -> int | str:
        visible = os.environ.get(VARIABLES["cuda"], "").split(",")[0]
        whole_gpu = f"GPU-{self.api.get_device_properties(index).uuid}"
        processes = nvml.gpu_processes(visible if visible.startswith("MIG-") else whole_gpu)
        if processes is None:
            return "NVML does not list the processes of this GPU"
        return self._own_row.find([Row(*process) for process in processes], reserved)


class NpuBackend(Backend):
    tensor_device_type = "npu"
    description = "torch.npu's allocator statistics, and npu-smi"

    def __init__(self, spec: DeviceSpec) -> None:
        try:
            self._torch_npu = importlib.import_module("torch_npu")
        except (ImportError, RuntimeError) as error:
            raise MemprofileError(
                f"cannot import torch_npu ({error}); install the torch-npu that matches torch, "
                "and source CANN's set_env.sh"
            ) from error
        super().__init__(spec, self._torch_npu.npu, self._torch_npu._C, "_npu")
        self._own_row = OwnRow("npu-smi")
        self._chip_numbers: list[int] = []

    def used_bytes(self, index: int) -> int:
        # Free memory is read through the thread's context, which torch_npu sets only on a change of
        # device. A new thread counts as being on device 0 already.
        if index == 0 and self.current_device() == 0:
            self.api.set_device(0)
        return super().used_bytes(index)

    def before_initialisation(self) -> None:
        self._own_row.rule_out(lambda: [p.pid for p in npu_smi.read_npu_smi().processes or ()])

    def process_bytes(self, index: int, reserved: int) -> int | str:
        listing = npu_smi.read_npu_smi()
        if listing.processes is None:
            return "this npu-smi prints no table of processes"
        # Kept, since the runtime ignores later changes to ASCEND_RT_VISIBLE_DEVICES.
        self._chip_numbers = self._chip_numbers or visible_npu_numbers(len(listing.chips))
        try:
            processes = listing.processes_on(listing.chips[self._chip_numbers[index]])
        except IndexError:
            raise MemprofileError(
                f"npu-smi lists no chip for npu:{index}; "
                f"do not change {VARIABLES['npu']} once the device is in use"
            ) from None
        return self._own_row.find(
            [Row(process.pid, process.used_bytes, process.container_pid) for process in processes],
            reserved,
            truncated=len(processes) >= npu_smi.MOST_PROCESSES_LISTED,
        )
