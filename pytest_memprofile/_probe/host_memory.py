"""How much host memory this process has in use, and which instance's work made it grow."""

import sys
import tracemalloc

from pytest_memprofile._devices.host_heap import heap_reader, python_object_bytes, resident_bytes
from pytest_memprofile._meters.protocol import Meter


def heap_in_use(meter: Meter | None, *, with_objects: bool) -> int:
    on_heap, in_all = meter.host_bytes_of_device() if meter else (0, 0)
    ours = tracemalloc.get_tracemalloc_memory() if tracemalloc.is_tracing() else 0
    if heap := heap_reader():
        return heap() - on_heap - ours + (python_object_bytes() if with_objects else 0)
    return resident_bytes() - in_all - ours


def pinned_bytes() -> int:
    """All that torch has pinned, in use or cached. The driver maps it outside the heap."""
    for name in ("torch_npu.npu", "torch.cuda"):
        device = sys.modules.get(name)
        if device and hasattr(device, "host_memory_stats") and device.is_initialized():
            stats = device.host_memory_stats()
            return int(max(stats.get(f"{k}_bytes.current", 0) for k in ("allocated", "reserved")))
    return 0


class HostShare:
    """Host memory has no owner tags, so growth goes to whichever instance ran last."""

    _running: "HostShare | None" = None

    def __init__(self, meter: Meter | None = None) -> None:
        """There is no meter in a process that has no part in the device."""
        self._meter = meter
        self._bytes = self._since = 0
        self.counts_objects = False

    def take_turn(self) -> None:
        if HostShare._running is not self:
            self.read()
            HostShare._running, self._since = self, self._in_use()

    def count_objects(self) -> None:
        """Count small objects too from now on. That is slow, so it waits for a cause."""
        self.read()
        self.counts_objects = True
        self._since = self._in_use()

    def read(self) -> int:
        if running := HostShare._running:
            now = running._in_use()
            running._bytes += now - running._since
            running._since = now
        return self._bytes

    def _in_use(self) -> int:
        return heap_in_use(self._meter, with_objects=self.counts_objects) + pinned_bytes()
