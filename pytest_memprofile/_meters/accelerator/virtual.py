"""The NPU meter on a virtual NPU, where a stand-in for torch_npu answers from the native meter.

Every figure comes through torch.npu's names, as it will on hardware. A native account beside each
account makes the tensors device memory, and knows their lines and which of them are asleep.
"""

from pytest_memprofile._data.profile import Device
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._meters.accelerator.backend import NpuBackend
from pytest_memprofile._meters.accelerator.meter import AcceleratorAccount, AcceleratorMeter
from pytest_memprofile._meters.cpu import CpuMeter
from pytest_memprofile._meters.native.library import process_counters
from pytest_memprofile._meters.protocol import Account, Block


class _VirtualNpuBackend(NpuBackend):
    tensor_device_type = "cpu"
    description = "torch.npu's allocator statistics, from a stand-in for torch_npu"

    def __init__(self, spec: DeviceSpec) -> None:
        super().__init__()
        self._spec = spec

    def is_initialised(self) -> bool:
        # Unlike on hardware, a tensor can be put on the device without torch.npu's knowledge.
        return super().is_initialised() or any(process_counters().live)

    def describe(self, index: int) -> Device:
        return self._spec.virtual_device(index)

    def before_initialisation(self) -> None:
        """There is no list of processes to find this one in."""

    def process_bytes(self, index: int, reserved: int) -> int:
        return int(self._torch_npu.virtual_process_bytes(index))


class VirtualNpuMeter(AcceleratorMeter):
    def __init__(self, spec: DeviceSpec) -> None:
        self._native = CpuMeter(spec)
        super().__init__(_VirtualNpuBackend(spec))

    def open_account(self) -> Account:
        return _VirtualNpuAccount(self, self._native.open_account())

    def device_used_bytes(self, index: int) -> int:
        return self.backend.used_bytes(index)

    def host_bytes_of_device(self) -> tuple[int, int]:
        return self._native.host_bytes_of_device()


class _VirtualNpuAccount(AcceleratorAccount):
    def __init__(self, meter: VirtualNpuMeter, native: Account) -> None:
        super().__init__(meter)
        self._native = native

    @property
    def device(self) -> Device:
        return self._native.device

    def bind(self) -> None:
        self._native.bind()
        self._native.enter()  # outside a scope, the stand-in has no current device
        try:
            super().bind()
        finally:
            self._native.exit()

    def enter(self) -> None:
        super().enter()
        self._native.enter()

    def exit(self) -> None:
        self._native.exit()
        super().exit()

    def take_peak(self) -> int:
        self._native.take_peak()
        return super().take_peak()

    def take_fragmentation(self) -> None:
        """Nothing is cached."""

    def trace(self, min_size: int | None) -> None:
        self._native.trace(min_size)

    def serial(self) -> int:
        return self._native.serial()

    def blocks(self) -> list[Block]:
        return self._native.blocks()

    def take_peak_blocks(self) -> list[Block]:
        return self._native.take_peak_blocks()

    def close(self) -> None:
        self._native.close()
