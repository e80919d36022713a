"""The native meter's counts for this process, in the shapes of torch's caching allocators."""

from typing import Any

from pytest_memprofile._meters.native import library as native


def memory_stats(index: int) -> dict[str, Any]:
    counters = native.process_counters()
    held = {
        "current": counters.live[index],
        "peak": counters.peak[index],
        "allocated": counters.bytes_ever[index],
        "freed": counters.bytes_ever[index] - counters.live[index],
    }
    blocks = {"current": counters.blocks[index], "allocated": counters.blocks_ever[index]}
    # Nothing is rounded or cached, so the three byte counts agree.
    names = ("requested_bytes", "allocated_bytes", "reserved_bytes")
    return {"allocation": {"all": blocks}, **{name: {"all": dict(held)} for name in names}}


def reset_peak(index: int) -> None:
    library = native.library()
    library.mp_take_peak(library.mp_process_account(), index)


def snapshot() -> dict[str, Any]:
    """Each allocation is a segment of its own, and there is no history."""
    segments = [
        {
            "device": block.device_index,
            "address": block.address,
            "total_size": block.size,
            "blocks": [
                {
                    "address": block.address,
                    "size": block.size,
                    "requested_size": block.size,
                    "state": "active_allocated",
                    "frames": [],
                }
            ],
        }
        for block in native.list_blocks(native.library().mp_blocks, None)
    ]
    return {"segments": segments, "device_traces": []}
