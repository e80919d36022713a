"""NVIDIA's management library, which answers without creating a CUDA context."""

import contextlib
from collections.abc import Iterator
from typing import Any

from pytest_memprofile._errors import MemprofileError

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    try:
        import pynvml
    except ImportError:
        raise MemprofileError(
            "measuring an NVIDIA GPU needs NVML's bindings; run `pip install nvidia-ml-py`"
        ) from None
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise MemprofileError(
            f"the NVIDIA driver does not answer ({error}); check that `nvidia-smi` works"
        ) from None


def gpu_uuids() -> list[str]:
    """In the order of the PCI bus."""
    with _nvml() as nvml:
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        return [nvml.nvmlDeviceGetUUID(handle) for handle in handles]


def gpu_processes(uuid: str) -> list[tuple[int, int | None]] | None:
    """Each process's pid and bytes. Some drivers withhold the bytes, and some the whole list."""
    with _nvml() as nvml:
        gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)
        try:
            processes = nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        except nvml.NVMLError as error:
            if error.value in (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_NO_PERMISSION):
                return None
            raise
        return [(process.pid, process.usedGpuMemory) for process in processes]
