"""Puts a stand-in allocator where torch.cuda and NVML, or torch_npu and npu-smi, would be."""

import os
import sys
from types import ModuleType, SimpleNamespace

import torch

from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._devices import npu_smi
from tests.devices.stand_in_drivers import install_nvml, npu_smi_text


class StandInDriver:
    """Lists the processes of each device. This one appears once it has a context."""

    def __init__(self, allocator):
        self.allocator = allocator
        self.own_pid = os.getpid()
        self.others = []  # (pid, bytes), on device 0
        self.calls = 0

    def processes(self, index):
        self.calls += index == 0
        own = [(self.own_pid, self.allocator.process_bytes(index))]
        return (self.others if index == 0 else []) + (
            own if index in self.allocator.contexts else []
        )


def install_cuda(monkeypatch, allocator):
    """Only the bindings are replaced, so torch's own Python runs above them."""
    driver = StandInDriver(allocator)
    bindings = {
        "_cuda_memoryStats": allocator.memory_stats,
        "_cuda_resetPeakMemoryStats": allocator.reset_peaks,
        "_cuda_memorySnapshot": allocator.snapshot,
        "_cuda_record_memory_history": allocator.record_history,
        "_cuda_record_memory_history_legacy": None,
        "_cuda_isHistoryEnabled": lambda: allocator.recording,
        "_cuda_emptyCache": allocator.empty_cache,
        "_cuda_getDeviceCount": lambda: allocator.count,
        "_accelerator_isAllocatorInitialized": lambda: allocator.initialised,
        "_accelerator_getDeviceStats": allocator.memory_stats,
        "_accelerator_resetPeakStats": allocator.reset_peaks,
    }
    for name, function in bindings.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)
    for name, function in _device_functions(allocator, "Stand-in GPU").items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.cuda.memory, "is_initialized", lambda: allocator.initialised)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=f"u{i}")
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    install_nvml(monkeypatch, allocator.count, driver.processes)
    _serve_empty(monkeypatch, allocator, "cuda")
    return driver


def install_npu(monkeypatch, allocator):
    driver = StandInDriver(allocator)
    bindings = SimpleNamespace(
        _npu_memoryStats=allocator.memory_stats,
        _npu_resetPeakMemoryStats=allocator.reset_peaks,
        _npu_memorySnapshot=allocator.snapshot,
        _npu_record_memory_history=allocator.record_history,
        _npu_isHistoryEnabled=lambda: allocator.recording,
    )

    def record(enabled="all", context="all", stacks="all", max_entries=sys.maxsize):
        bindings._npu_record_memory_history(enabled, context, stacks, max_entries)

    _install_torch_npu(
        monkeypatch,
        bindings,
        device_count=lambda: allocator.count,
        empty_cache=allocator.empty_cache,
        memory=SimpleNamespace(_snapshot=allocator.snapshot, _record_memory_history=record),
        **_device_functions(allocator, "Stand-in NPU"),
    )

    def table():
        chips = (driver.processes(index) for index in range(allocator.count))
        return npu_smi_text([[(pid, size // MiB) for pid, size in chip] for chip in chips])

    monkeypatch.setattr(npu_smi, "read_npu_smi", lambda: npu_smi.parse_listing(table()))
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    _serve_empty(monkeypatch, allocator, "npu")
    return driver


def _install_torch_npu(monkeypatch, bindings, **functions):
    torch_npu = ModuleType("torch_npu")
    torch_npu._C, torch_npu.npu = bindings, SimpleNamespace(**functions)
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    for name in ("_accelerator_getDeviceStats", "_accelerator_resetPeakStats"):
        monkeypatch.setattr(torch._C, name, getattr(torch._C, name))  # to undo the meter's wrapper
    return torch_npu


def _device_functions(allocator, model):
    return {
        "is_initialized": lambda: allocator.initialised,
        "current_device": allocator.current_device,
        "set_device": allocator.set_device,
        "mem_get_info": allocator.mem_get_info,
        "get_device_name": lambda index: model,
    }


def _serve_empty(monkeypatch, allocator, device_type):
    real_empty = torch.empty

    def empty(*size, device=None, **options):
        if device == device_type or isinstance(device, int):
            return allocator.allocate(*size, device if isinstance(device, int) else None)
        return real_empty(*size, device=device, **options)

    monkeypatch.setattr(torch, "empty", empty)
