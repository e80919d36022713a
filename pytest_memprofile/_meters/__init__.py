"""Meters count bytes on a device. Importing this package does not import torch."""

import functools

from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.protocol import Meter


@functools.cache
def open_meter(spec: DeviceSpec) -> Meter:
    """This process's meter for the device."""
    if spec.kind == "virtual":
        from pytest_memprofile._meters.cpu import CpuMeter

        return CpuMeter(spec)
    raise MemprofileError(f"there is no meter for {spec.kind}")
