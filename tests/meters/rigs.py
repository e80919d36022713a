"""A meter, with the means to act as an engine on its device."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from pytest_memprofile._backends import open_meter
from pytest_memprofile._backends.detect import resolve_device
from pytest_memprofile._data.sizes import GiB
from pytest_memprofile._devices.spec import DeviceSpec, spec_from_environment
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.native import library as native
from pytest_memprofile._meters.protocol import Meter
from tests.meters import forked, native_statistics

SPEC = spec_from_environment()
# The stand-in that --memprofile-device has put under this pytest.
DRIVER = SPEC.backend if SPEC and SPEC.is_virtual and SPEC.backend != "generic" else None
only_on_cuda = pytest.mark.skipif(DRIVER != "cuda", reason="needs the stand-in CUDA driver")


@dataclass
class Rig:
    meter: Meter
    count: int
    select: Callable[[int], None]
    engine_statistics: Callable[[int], dict]
    engine_reset: Callable[[int], None]

    @property
    def api(self):
        """torch.cuda or torch.npu."""
        return self.meter.allocator.api

    def allocate(self, size):
        return torch.empty(size, dtype=torch.uint8, device=self.meter.tensor_device_type)

    def allocate_outside_torch(self, size):
        """Returns the function that frees it."""
        address, size = ctypes.c_void_p(), ctypes.c_size_t(size)
        if DRIVER == "cuda":
            runtime = ctypes.CDLL("libcuda.so.1")
            assert runtime.cudaMalloc(ctypes.byref(address), size) == 0
            return lambda: runtime.cudaFree(address)
        runtime = ctypes.CDLL("libascendcl.so")
        assert runtime.aclrtMalloc(ctypes.byref(address), size, 0) == 0
        return lambda: runtime.aclrtFree(address)

    def graph(self):
        """A graph, and the scope that captures it."""
        graph = self.api.CUDAGraph() if DRIVER == "cuda" else self.api.NPUGraph()
        return graph, self.api.graph(graph)

    def account(self, owns_process=None):
        account = self.meter.open_account()
        with charged(account):
            account.bind(owns_process=owns_process)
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


class Neighbour:
    """Another process on the device. Start it before this one touches the device."""

    def __init__(self, rig, index=0):
        def serve(test):
            rig.select(index)
            rig.api.mem_get_info(index)
            frees = []
            while True:
                test.send("ready")
                if size := test.recv():
                    frees.append(rig.allocate_outside_torch(size))
                else:
                    frees.pop()()

        self.pid, self._process = forked.start(serve)
        self._process.recv()

    def allocate(self, size):
        self._process.send(size)
        self._process.recv()

    def free_last(self):
        self.allocate(None)

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


def count_calls(monkeypatch, owner, name):
    """A list that grows with each call of a method."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or real(*args))
    return calls


def build_rig(name, folder):
    if name in ("cuda", "npu"):
        return _hardware(name)
    if name != "cpu":
        return _accelerator(open_meter(SPEC), SPEC.count)
    spec = DeviceSpec("generic", 2 * GiB, 2, ledger=str(folder / "ledger"))
    engine = native_statistics.memory_stats, native_statistics.reset_peak
    return Rig(open_meter(spec), spec.count, native.library().mp_select_device, *engine)


def _hardware(kind):
    try:
        meter = open_meter(resolve_device(kind, dry_run=False))
    except MemprofileError as error:
        if "this machine has no" not in str(error):
            raise
        pytest.skip(f"no {kind} hardware")
    rig = _accelerator(meter, meter.allocator.device_count())
    rig.select(0)
    rig.api.empty_cache()
    return rig


def _accelerator(meter, count):
    api = meter.allocator.api
    engine = api.memory_stats_as_nested_dict, api.reset_peak_memory_stats
    return Rig(meter, count, api.set_device, *engine)
