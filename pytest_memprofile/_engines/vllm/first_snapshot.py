"""Memory outside torch that a worker takes in `init_device`, after its first snapshot.

The meter starts when that method ends, and takes all that came before for the driver's context.
The engine is right to charge itself for this part, such as the kernels of its runner's constructor.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pytest_memprofile._patching import wrapping

_MODULE = "vllm.utils.mem_utils"
_taken: list[Any] = []


@wrapping(_MODULE, "MemorySnapshot.measure")
def _keep_a_copy(measure: Callable[[Any], None], snapshot: Any) -> None:
    """A copy, since what the engine then does with its snapshot is under test."""
    measure(snapshot)
    _taken.append(copy.copy(snapshot))


class FirstSnapshot:
    gained_since = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _taken.clear()
        with _keep_a_copy.applied() if _MODULE in sys.modules else contextlib.nullcontext():
            yield
        if _taken:
            now = copy.copy(first := _taken[0])
            now.measure()
            self.gained_since = max(now.non_torch_memory - first.non_torch_memory, 0)
