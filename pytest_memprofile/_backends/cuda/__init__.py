"""NVIDIA GPUs, through torch.cuda."""

import importlib.util
import os
import sys
from pathlib import Path

from pytest_memprofile._backends.cuda import nvml
from pytest_memprofile._backends.interface import Accelerator, VisibleDevice
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.protocol import Meter
from pytest_memprofile._simulation.refusals import missing_for_lack_of_nvcc


class Cuda(Accelerator):
    product, variable = "NVIDIA GPU", nvml.VISIBLE_VARIABLE
    nodes, tool = "nvidia[0-9]*", "nvidia-smi"
    torch_module = "torch.cuda"
    left_out = "what cuDNN, NCCL and FlashInfer take"

    def open_meter(self) -> Meter:
        from pytest_memprofile._backends.cuda.allocator import CudaAllocator
        from pytest_memprofile._meters.accelerator.meter import AcceleratorMeter

        return AcceleratorMeter(CudaAllocator(self.spec))

    def environment(self) -> dict[str, str]:
        # Or torch.cuda.is_available() would fix the devices before a lease, and rule out a fork.
        variables = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        if not self.spec.is_virtual:
            return variables
        from pytest_memprofile._simulation import cuda

        return variables | cuda.environment(self.spec)

    def not_simulated(self, error: str) -> str | None:
        return missing_for_lack_of_nvcc(error) if self.spec.is_virtual else None

    def makes(self, label: str) -> bool:
        return "ascend" not in label.lower()  # not every driver's name for a card has "NVIDIA"

    def _listed_devices(self) -> list[VisibleDevice]:
        uuids, text = nvml.gpu_uuids(), os.environ.get(self.variable)
        if text is None:
            return [VisibleDevice(str(at), uuid) for at, uuid in enumerate(uuids)]
        devices = []
        for selector in map(str.strip, text.split(",")):
            identity = _identity(selector, uuids)
            if identity is None:
                break  # as CUDA does
            devices.append(VisibleDevice(selector, identity))
        if not devices or len({device.identity for device in devices}) < len(devices):
            raise MemprofileError(
                f"{self.variable}={text!r} selects no GPU; name each once, "
                f"by number or UUID, from the {len(uuids)} that `nvidia-smi -L` lists"
            )
        return devices

    def _require_torch(self) -> None:
        torch = importlib.util.find_spec("torch")
        folders = (torch and torch.submodule_search_locations) or ()
        # A CPU build ships libc10 without its CUDA half. Other layouts are left for the meter.
        libraries = {path.name for each in folders for path in Path(each).glob("lib/libc10*.so")}
        if torch is None or (libraries and "libc10_cuda.so" not in libraries):
            raise MemprofileError("no CUDA build of torch is installed; install one")
        if "pynvml" not in sys.modules and importlib.util.find_spec("pynvml") is None:
            raise MemprofileError("NVML's bindings are missing; run `pip install nvidia-ml-py`")

    def _load_stand_in(self) -> None:
        from pytest_memprofile._simulation import cuda
        from pytest_memprofile._simulation.cuda import compilers

        cuda.install(self.spec)
        compilers.install()


def _identity(selector: str, uuids: list[str]) -> str | None:
    if selector.startswith("MIG-"):
        return selector
    if selector.startswith("GPU-"):
        matches = [uuid for uuid in uuids if uuid.startswith(selector)]
        return matches[0] if len(matches) == 1 else None
    return uuids[int(selector)] if selector.isdecimal() and int(selector) < len(uuids) else None
