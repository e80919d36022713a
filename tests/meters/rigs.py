"""A meter, with the means to act as an engine on its device."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from pytest_memprofile._data.sizes import GiB
from pytest_memprofile._devices.detect import resolve_device
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters import open_meter
from pytest_memprofile._meters.accelerator.backend import CudaBackend, NpuBackend
from pytest_memprofile._meters.accelerator.meter import AcceleratorMeter
from pytest_memprofile._meters.native import library as native
from pytest_memprofile._meters.protocol import Meter
from tests.meters import native_statistics, stand_in_vendors
from tests.meters.stand_in_allocator import StandInAllocator

STAND_INS = ["stand-in cuda", "stand-in npu"]
EVERY_RIG = ["cpu", *STAND_INS, "cuda", "npu"]


@dataclass
class Rig:
    meter: Meter
    count: int
    select: Callable[[int], None]
    engine_statistics: Callable[[int], dict]
    engine_reset: Callable[[int], None]
    allocator: StandInAllocator | None = None
    driver: stand_in_vendors.StandInDriver | None = None

    def allocate(self, size):
        return torch.empty(size, dtype=torch.uint8, device=self.meter.tensor_device_type)

    def account(self):
        account = self.meter.open_account()
        with charged(account):
            account.bind()
        return account

    def engine_reads(self, statistic, field="peak"):
        return self.engine_statistics(0)[f"{statistic}_bytes"]["all"][field]


@contextlib.contextmanager
def charged(account):
    account.enter()
    try:
        yield account
    finally:
        account.exit()


def build_rig(name, monkeypatch, folder):
    if name in ("cuda", "npu"):
        return _hardware(name)
    if name in STAND_INS:
        return _stand_in(name, monkeypatch)
    spec = DeviceSpec("virtual", 2 * GiB, 2, ledger=str(folder / "ledger"))
    engine = native_statistics.memory_stats, native_statistics.reset_peak
    return Rig(open_meter(spec), spec.count, native.library().mp_select_device, *engine)


def _hardware(kind):
    try:
        meter = open_meter(resolve_device(kind, dry_run=False))
    except MemprofileError as error:
        if "this machine has no" not in str(error):
            raise
        pytest.skip(f"no {kind} hardware")
    api = getattr(torch, kind)
    api.set_device(0)
    api.empty_cache()
    engine = api.memory_stats_as_nested_dict, api.reset_peak_memory_stats
    return Rig(meter, api.device_count(), api.set_device, *engine)


def _stand_in(name, monkeypatch):
    if name == "stand-in cuda":
        allocator = StandInAllocator()
        driver = stand_in_vendors.install_cuda(monkeypatch, allocator)
        backend = CudaBackend(DeviceSpec("cuda"))
        engine = torch.cuda.memory_stats_as_nested_dict, torch.cuda.reset_peak_memory_stats
    else:
        allocator = StandInAllocator(padding=32)
        driver = stand_in_vendors.install_npu(monkeypatch, allocator)
        backend, engine = NpuBackend(DeviceSpec("npu")), _npu_engine()
    meter = AcceleratorMeter(backend)
    return Rig(meter, allocator.count, allocator.set_device, *engine, allocator, driver)


def _npu_engine():
    bindings = sys.modules["torch_npu"]._C
    return (
        lambda index: bindings._npu_memoryStats(index),
        lambda index: bindings._npu_resetPeakMemoryStats(index),
    )
