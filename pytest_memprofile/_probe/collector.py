"""Notes how much device memory each run of the garbage collector frees."""

import gc
import weakref
from collections.abc import Callable

_watches: set[weakref.ref["CollectorWatch"]] = set()


class CollectorWatch:
    """`read` is called in the middle of anything, so it must take no lock."""

    def __init__(self, read: Callable[[], int]) -> None:
        self.most_freed = self._before = 0
        self._read = read
        _watches.add(weakref.ref(self, _watches.discard))
        if _on_collection not in gc.callbacks:
            gc.callbacks.append(_on_collection)

    def stop(self) -> None:
        _watches.discard(weakref.ref(self))

    def note(self, phase: str) -> None:
        if phase == "start":
            self._before = self._read()
        else:
            self.most_freed = max(self.most_freed, self._before - self._read())


def _on_collection(phase: str, _: object) -> None:
    for reference in _watches.copy():  # in one step, since another thread may be changing it
        if watch := reference():
            watch.note(phase)
