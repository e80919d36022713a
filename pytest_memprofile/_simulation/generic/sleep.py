"""vLLM's sleep-mode allocator, on a virtual device."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch

from pytest_memprofile._meters.native import library as native

_WOKEN_BY_NAME = ("weights", "kv_cache")  # any other pool wakes with the first of these
_pool_numbers = itertools.count(1)


class SleepPools:
    """Only memory allocated inside a pool sleeps. Its contents survive, at either level."""

    def __init__(self) -> None:
        self._pools: dict[str, int] = {}

    @contextlib.contextmanager
    def use_memory_pool(self, tag: str) -> Iterator[None]:
        with native.scope(pool=self._pools.setdefault(tag, next(_pool_numbers))):
            yield

    def suspend(self, level: object = 1) -> None:
        self.discard(list(self._pools))

    def discard(self, tags: Sequence[str]) -> None:
        for tag in self._pools.keys() & tags:
            native.library().mp_set_asleep(self._pools[tag], True)

    def resume(self, tags: Sequence[str] | None = None) -> None:
        for tag, pool in self._pools.items():
            wanted = tags is None or tag in tags or tag not in _WOKEN_BY_NAME
            if wanted and not native.library().mp_set_asleep(pool, False):
                raise torch.OutOfMemoryError(f"The virtual device has no room to wake {tag}.")
