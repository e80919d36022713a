"""The CPU meter: exact to the byte, temporaries inside operators included."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator

from pytest_memprofile._data.profile import Device
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._meters.native import library as native
from pytest_memprofile._meters.protocol import Block, Refused, Usage
from pytest_memprofile._meters.sites import Site


class CpuMeter:
    tensor_device_type = "cpu"
    description = "a wrapper around torch's CPU allocator"
    tells_threads_apart = True

    def __init__(self, spec: DeviceSpec) -> None:
        self._spec = spec
        self._library = native.attach(spec)
        self._last_bound = 0

    def open_account(self) -> "CpuAccount":
        return CpuAccount(self._spec, self._current_device)

    def open_default_account(self, *, from_the_start: bool = False) -> "CpuAccount":
        return _DefaultAccount(self._spec, self._current_device)

    def used_if_open(self) -> int:
        return self.device_used_bytes(0)

    def context_bytes(self) -> int:
        return 0

    def _current_device(self) -> int:
        """A choice of device ends with its scope here, while on hardware it would last."""
        if (chosen := self._library.mp_current_device()) != native.HOST:
            self._last_bound = chosen
        return self._last_bound

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        process = native.process_counters()
        peaks = list(process.peak)
        try:
            yield
        finally:
            for index, peak in enumerate(peaks):
                process.peak[index] = max(peak, process.live[index])

    def device_used_bytes(self, index: int) -> int:
        return int(self._library.mp_device_used(index))

    def host_bytes_of_device(self) -> tuple[int, int]:
        return self._library.mp_host_bytes(False), self._library.mp_host_bytes(True)

    def snapshot(self, *, keeps_on: bool) -> None:
        return None

    def free_workspaces(self) -> None:
        pass

    def take_notes(self) -> list[str]:
        return []


class CpuAccount:
    def __init__(self, spec: DeviceSpec, current_device: Callable[[], int]) -> None:
        self._current_device = current_device
        self._spec = spec
        self._library = native.attach(spec)
        self._address: int = self._library.mp_new_account()
        self._counters = native.Counters.from_address(self._address)
        self._index = 0

    @property
    def device(self) -> Device:
        return self._spec.virtual_device(self._index)

    def bind(self, *, owns_process: bool | None = None) -> None:
        self._index = self._counters.own_device = self._current_device()

    def enter(self) -> None:
        self._library.mp_enter(self._address, self._index)

    def exit(self) -> None:
        self._library.mp_exit()

    def expect_own_threads(self) -> None:
        self._counters.has_own_threads = True

    def reader(self) -> Callable[[], int]:
        return functools.partial(self._counters.live.__getitem__, self._index)

    def usage(self) -> Usage:
        live = self._counters.live[self._index]
        return Usage(allocated=live, requested=live, reserved=None, outside_torch=0)

    def read_outside_torch(self) -> int:
        return 0

    def take_peak(self) -> int:
        return int(self._library.mp_take_peak(self._address, self._index))

    def begin_call(self) -> None:
        self._library.mp_begin_call()

    def call_bytes(self) -> tuple[int, int]:
        return self._library.mp_call_bytes(True), self._library.mp_call_bytes(False)

    def take_refused(self) -> Refused | None:
        counters = self._counters
        size, counters.refused = counters.refused, 0
        site = native.sites.site(counters.refused_site)
        return Refused(size, counters.free_when_refused, site and site.line) if size else None

    def give_up(self, addresses: Collection[int]) -> None:
        for address in addresses:
            self._library.mp_give_up(self._address, address)

    def take_fragmentation(self) -> None:
        return None

    def elsewhere(self) -> dict[int, int] | None:
        others = [index for index in range(self._spec.count) if index != self._index]
        return {index: self._counters.highest[index] for index in others} or None

    def trace(self, min_size: int | None) -> None:
        self._counters.trace_from = native.NEVER if min_size is None else min_size

    def serial(self) -> int:
        return int(self._library.mp_serial())

    def blocks(self) -> list[Block]:
        return native.list_blocks(self._library.mp_blocks, self._address)

    def take_peak_blocks(self) -> list[Block]:
        return native.list_blocks(self._library.mp_take_peak_blocks, self._address)

    def take_largest_blocks(self) -> dict[Site, int]:
        blocks = native.list_blocks(self._library.mp_take_largest_blocks, self._address)
        return {block.site: block.size for block in blocks if block.site}

    def close(self) -> None:
        self.trace(None)
        self.take_peak_blocks()
        self.take_largest_blocks()


class _DefaultAccount(CpuAccount):
    """Its tensors stay host memory, and take nothing from the device."""

    def __init__(self, spec: DeviceSpec, current_device: Callable[[], int]) -> None:
        super().__init__(spec, current_device)
        self._outer = self._library.mp_set_default(self._address)

    def close(self) -> None:
        self._library.mp_set_default(self._outer)
        super().close()
