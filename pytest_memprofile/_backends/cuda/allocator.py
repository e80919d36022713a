"""The names of torch.cuda that the meter uses."""

import os

import torch

from pytest_memprofile._backends.cuda import nvml
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.accelerator.allocator import Allocator
from pytest_memprofile._meters.accelerator.own_row import OwnRow, Row


class CudaAllocator(Allocator):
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

    def free_workspaces(self) -> None:
        torch._C._cuda_clearCublasWorkspaces()

    def before_initialisation(self) -> None:
        self._own_row.rule_out(
            lambda: [pid for gpu in nvml.gpu_uuids() for pid, _ in nvml.gpu_processes(gpu) or ()]
        )

    def process_bytes(self, index: int, reserved: int) -> int | str:
        visible = os.environ.get(nvml.VISIBLE_VARIABLE, "").split(",")[0]
        whole_gpu = f"GPU-{self.api.get_device_properties(index).uuid}"
        processes = nvml.gpu_processes(visible if visible.startswith("MIG-") else whole_gpu)
        if processes is None:
            return "NVML does not list the processes of this GPU"
        return self._own_row.find([Row(*process) for process in processes], reserved)
