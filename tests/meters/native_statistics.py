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
