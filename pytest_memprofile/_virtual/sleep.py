"""vLLM's sleep-mode allocator, on a virtual device."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch

from pytest_memprofile._meters.native import library as native

_pool_numbers = itertools.count(1)


class SleepPools:
    """Only memory allocated inside a pool sleeps. Its contents survive, at either level."""

    def __init__(self) -> None:
        self._pools: dict[str, int] = {}

    @contextlib.contextmanager
    def use_memory_pool(self, tag: str) -> Iterator[None]:
        with native.scope(pool=self._pools.setdefault(tag, next(_pool_numbers))):
            yield

    def suspend(self, level: int = 1) -> None:
        for pool in self._pools.values():
            native.library().mp_set_asleep(pool, True)

    def resume(self, tags: Sequence[str] | None = None) -> None:
        for tag, pool in self._pools.items():
            if (tags is None or tag in tags) and not native.library().mp_set_asleep(pool, False):
                raise torch.OutOfMemoryError(f"The virtual device has no room to wake {tag}.")
