"""Meters count bytes on a device. Importing this package does not import torch."""

import functools

from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._meters.protocol import Meter


@functools.cache
def open_meter(spec: DeviceSpec) -> Meter:
    """This process's meter for the device. Opening it does not initialise the device."""
    if spec.is_generic:
        from pytest_memprofile._meters.cpu import CpuMeter

        return CpuMeter(spec)
    from pytest_memprofile._meters.accelerator.backend import CudaBackend, NpuBackend
    from pytest_memprofile._meters.accelerator.meter import AcceleratorMeter

    return AcceleratorMeter(NpuBackend(spec) if spec.is_ascend else CudaBackend(spec))
