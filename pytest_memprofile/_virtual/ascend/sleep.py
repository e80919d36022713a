"""Stands in for vllm-ascend's CaMemAllocator, which maps and unmaps pages through CANN."""

import contextlib
from collections.abc import Iterator, Sequence

from pytest_memprofile._meters.native import library as native
from pytest_memprofile._virtual.sleep import SleepPools


class SleepAllocator:
    def __init__(self) -> None:
        self._pools = SleepPools()
        self._serials: list[range] = []  # of the allocations made in a pool

    @contextlib.contextmanager
    def use_memory_pool(self, tag: str | None = None) -> Iterator[None]:
        before = native.library().mp_serial()
        with self._pools.use_memory_pool(tag or "default"):
            yield
        self._serials.append(range(before + 1, native.library().mp_serial() + 1))

    def sleep(self, offload_tags: object = None) -> None:
        self._pools.suspend()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        self._pools.resume(tags)

    def get_current_usage(self) -> int:
        blocks = native.list_blocks(native.library().mp_blocks, None)
        return sum(b.size for b in blocks if any(b.serial in made for made in self._serials))
