"""Meters count bytes on a device. Importing this package does not import torch."""

import functools
import sys

from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._meters.protocol import Meter


def open_meter(spec: DeviceSpec) -> Meter:
    """This process's meter for the device. Opening it does not initialise the device."""
    ascend = spec.preset is not None and spec.preset.vendor == "ascend"
    stand_in = "virtual_process_bytes" in getattr(sys.modules.get("torch_npu"), "__dict__", ())
    return _open_meter(spec, ascend and stand_in)


@functools.cache
def _open_meter(spec: DeviceSpec, virtual_npu: bool) -> Meter:
    if virtual_npu:
        from pytest_memprofile._meters.accelerator.virtual import VirtualNpuMeter

        return VirtualNpuMeter(spec)
    if spec.kind == "virtual":
        from pytest_memprofile._meters.cpu import CpuMeter

        return CpuMeter(spec)
    from pytest_memprofile._meters.accelerator.backend import CudaBackend, NpuBackend
    from pytest_memprofile._meters.accelerator.meter import AcceleratorMeter

    return AcceleratorMeter(NpuBackend() if spec.kind == "npu" else CudaBackend())
