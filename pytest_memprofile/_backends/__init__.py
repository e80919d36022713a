"""A back end for each kind of device. Nothing outside this package asks which one a run has.

Importing this does not import torch, since every process of a run does.
"""

import functools

from pytest_memprofile._backends.cuda import Cuda
from pytest_memprofile._backends.generic import Generic
from pytest_memprofile._backends.interface import Accelerator, Backend
from pytest_memprofile._backends.npu import Npu
from pytest_memprofile._devices.spec import BackendName, DeviceSpec
from pytest_memprofile._meters.protocol import Meter

ACCELERATORS: dict[BackendName, type[Accelerator]] = {"npu": Npu, "cuda": Cuda}  # as `auto` tries
_BACKENDS: dict[BackendName, type[Backend]] = {**ACCELERATORS, "generic": Generic}


def backend_of(spec: DeviceSpec) -> Backend:
    return _BACKENDS[spec.backend](spec)


def cards_of(spec: DeviceSpec) -> Accelerator:
    """The back end of a real device."""
    return ACCELERATORS[spec.backend](spec)


@functools.cache
def open_meter(spec: DeviceSpec) -> Meter:
    """This process's one meter for the device."""
    return backend_of(spec).open_meter()
