"""A stand-in for the caching allocator and the driver of hardware that is absent.

It rounds, caches and reuses addresses as the real ones do, and answers through functions shaped
like their compiled bindings. It holds no real memory.
"""

import collections
import copy
import sys
import threading
from dataclasses import dataclass, field

from pytest_memprofile._data.sizes import GiB, MiB

TOTAL = 8 * GiB
CONTEXT = 300 * MiB
SEGMENT = 2 * MiB


@dataclass
class _Block:
    device: int
    address: int
    segment: int
    size: int = 0
    requested: int = 0
    state: str = "inactive"
    frames: list = field(default_factory=list)


class StandInTensor:
    def __init__(self, allocator, block, device, nbytes):
        self._allocator, self._block, self.device, self.nbytes = allocator, block, device, nbytes

    def data_ptr(self):
        return self._block.address

    def record_stream(self):
        """Its block will wait for `finish_streams` once it is freed."""
        self._allocator.on_other_streams.append(self._block)

    def __del__(self):
        if self._block:
            self._allocator.free(self._block)


class StandInAllocator:
    def __init__(self, *, padding=0, count=2):
        self.padding, self.count = padding, count
        self.initialised = False
        self.contexts = set()
        self.outside = [0] * count  # this process's, beyond its context
        self.neighbours = [0] * count
        self.snapshots = 0
        self.on_other_streams = []
        self.recording = False
        self.traces = [collections.deque() for _ in range(count)]
        self._thread = threading.local()
        self._lock = threading.RLock()
        self._blocks = []
        self._next_address = 1 << 40
        names = ("allocation", "requested_bytes", "allocated_bytes", "reserved_bytes")
        counter = {"current": 0, "peak": 0, "allocated": 0, "freed": 0}
        self._statistics = [
            {
                "num_ooms": 0,
                **{n: {"all": dict(counter), "large_pool": dict(counter)} for n in names},
            }
            for _ in range(count)
        ]

    def current_device(self):
        self.initialised = True
        return getattr(self._thread, "device", 0)

    def set_device(self, index):
        self._touch(index)
        self._thread.device = index

    def allocate(self, requested, index=None):
        index = self.current_device() if index is None else index
        self._touch(index)
        if not requested:
            return StandInTensor(self, None, index, 0)
        with self._lock:
            size = _round_up(requested + self.padding, 512)
            block = self._find_block(index, _round_up(size, SEGMENT))
            block.size, block.requested, block.state = size, requested, "active_allocated"
            block.frames = _frames() if self.recording else []
            self._count(index, allocation=1, requested_bytes=requested, allocated_bytes=size)
            self._trace("alloc", block)
        return StandInTensor(self, block, index, requested)

    def free(self, block):
        with self._lock:
            self._count(block.device, allocation=-1, allocated_bytes=-block.size)
            self._trace("free_requested", block)
            block.state = "active_pending_free"
            if block not in self.on_other_streams:
                self._finish_free(block)

    def finish_streams(self):
        while self.on_other_streams:
            self._finish_free(self.on_other_streams.pop())

    def empty_cache(self):
        for block in [block for block in self._blocks if block.state == "inactive"]:
            self._blocks.remove(block)
            self._count(block.device, reserved_bytes=-block.segment)

    def memory_stats(self, index):
        assert self.initialised
        with self._lock:
            return copy.deepcopy(self._statistics[index])

    def reset_peaks(self, index):
        assert self.initialised
        for counter in self._counters(index):
            counter["peak"] = counter["current"]

    def reset_accumulated(self, index):
        for counter in self._counters(index):
            counter["allocated"] = counter["freed"] = 0

    def record_history(self, enabled, context, stacks, max_entries, clear=True, *_):
        self.initialised = True
        self.recording = enabled is not None
        kept = [trace if self.recording and not clear else () for trace in self.traces]
        self.traces = [collections.deque(trace, max_entries) for trace in kept]

    def snapshot(self, *_):
        self.snapshots += 1
        with self._lock:
            segments = [
                {"device": block.device, "blocks": [_describe(block)]} for block in self._blocks
            ]
            return {"segments": segments, "device_traces": [list(trace) for trace in self.traces]}

    def process_bytes(self, index):
        reserved = self._statistics[index]["reserved_bytes"]["all"]["current"]
        return reserved + self.outside[index] + (CONTEXT if index in self.contexts else 0)

    def mem_get_info(self, index):
        self._touch(index)
        return TOTAL - self.process_bytes(index) - self.neighbours[index], TOTAL

    def _touch(self, index):
        self.initialised = True
        self.contexts.add(index)

    def _find_block(self, index, segment):
        for block in self._blocks:
            if (block.device, block.segment, block.state) == (index, segment, "inactive"):
                return block
        self._blocks.append(_Block(index, self._next_address, segment))
        self._next_address += segment
        self._count(index, reserved_bytes=segment)
        return self._blocks[-1]

    def _finish_free(self, block):
        self._count(block.device, requested_bytes=-block.requested)
        self._trace("free_completed", block)
        block.state = "inactive"

    def _counters(self, index):
        pools = (pools for pools in self._statistics[index].values() if isinstance(pools, dict))
        return [counter for pool in pools for counter in pool.values()]

    def _count(self, index, **changes):
        for name, change in changes.items():
            for counter in self._statistics[index][name].values():
                counter["current"] += change
                counter["peak"] = max(counter["peak"], counter["current"])
                counter["allocated" if change > 0 else "freed"] += abs(change)

    def _trace(self, action, block):
        if self.recording:
            event = {"action": action, "addr": block.address, "size": block.requested}
            self.traces[block.device].append({**event, "frames": block.frames})


def _describe(block):
    return {
        "address": block.address,
        "size": block.size,
        "requested_size": block.requested,
        "state": block.state,
        "frames": block.frames,
    }


def _frames():
    frames, frame = [], sys._getframe()
    while frame:
        code = frame.f_code
        if "stand_in_" not in code.co_filename:  # these play compiled code
            frames.append(
                {"filename": code.co_filename, "line": frame.f_lineno, "name": code.co_name}
            )
        frame = frame.f_back
    return frames


def _round_up(size, step):
    return -(-size // step) * step
