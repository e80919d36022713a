"""What the device shows of an instance beside its tensors, read as each phase ends."""

from collections.abc import Callable

from pytest_memprofile._data.profile import SERVING, PhaseName, Refusal, Retained, Stray
from pytest_memprofile._meters import first_use
from pytest_memprofile._meters.protocol import Account, Meter
from pytest_memprofile._probe.holders import Roots
from pytest_memprofile._probe.occupancy import OccupancyLog
from pytest_memprofile._probe.retention import explain_blocks


class DeviceLog:
    def __init__(self, meter: Meter, account: Account) -> None:
        self._meter, self._account = meter, account
        self.occupancy = OccupancyLog(meter, account)
        self.outside_torch = 0
        self.fragmentation: int | None = None
        self._after_start_up: int | None = None
        self.strays: dict[int, Stray] | None = None  # None where only one device is visible
        self.refusals: dict[bool, Refusal] = {}  # the largest, by whether it was serving

    def sample(self, phase: PhaseName, counted_apart: int, roots: Callable[[], Roots]) -> None:
        """Graphs and a mapped KV cache are outside torch too, but have figures of their own."""
        account = self._account
        self.outside_torch = max(self.outside_torch, account.usage().outside_torch - counted_apart)
        if (unused := account.take_fragmentation()) is not None:
            self.fragmentation = max(self.fragmentation or 0, unused)
        if (elsewhere := account.elsewhere()) is None:
            return
        self.strays = self.strays or {}
        for index, peak in elsewhere.items():
            if peak > (self.strays[index].peak_bytes if index in self.strays else 0):
                blocks = [block for block in account.blocks() if block.device_index == index]
                kept = explain_blocks(blocks, roots())
                if not kept and (line := first_use.lines.get(index)):
                    kept = (Retained(1, peak, "device context", line=line),)
                self.strays[index] = Stray(index, peak, phase, kept)

    def note_refusal(
        self, phase: PhaseName, size: int, free: int, line: str | None, adopted: int
    ) -> None:
        known, device = self.refusals.get(phase in SERVING), self._account.device
        if known is None or size > known.size_bytes:
            others = self._meter.device_used_bytes(device.index) - self._account.usage().on_device
            held = max(device.total_bytes - free - others, 0) + adopted
            self.refusals[phase in SERVING] = Refusal(size, free, phase, line, held)

    def end_start_up_phase(self) -> None:
        self._after_start_up = self.fragmentation

    def next_test(self) -> None:
        self.refusals.pop(True, None)
        self.occupancy.next_test()
        self.fragmentation = self._after_start_up
