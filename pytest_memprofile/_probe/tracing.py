"""Decides when an account's allocations are traced to their lines of code."""

from typing import Any

import torch

from pytest_memprofile._data.sizes import KiB
from pytest_memprofile._meters.protocol import Account

LARGE = 256 * KiB  # naming the line costs microseconds, which only so large an operator hides

_MOST_TRACED_CALLS = 32
_TRACED_REPEATS = 2
_PLAIN = (bool, int, float, str, type(None))


class Tracing:
    """Shares the account's one switch between those who want lines named."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self.enabled = True
        self._wanted: dict[int, int] = {}
        self._min_size: int | None = None

    def want(self, asker: object, min_size: int | None) -> None:
        if min_size is None or not self.enabled:
            self._wanted.pop(id(asker), None)
        else:
            self._wanted[id(asker)] = min_size
        smallest = min(self._wanted.values(), default=None)
        if smallest != self._min_size:
            self._min_size = smallest
            self._account.trace(smallest)


class TracedCalls:
    """Picks which of a test's calls to trace on a vendor's allocator.

    That takes a traceback for every allocation or for none. So only the first calls are traced,
    and none that repeats the last few, with like arguments and as much memory held.
    """

    def __init__(self, account: Account) -> None:
        self._read = account.reader()
        self._left = _MOST_TRACED_CALLS
        self._last: object = None
        self._repeats = 0

    def includes(self, function: object, args: Any, kwargs: Any) -> bool:
        if not self._left:
            return False
        arguments = [*map(_likeness, (*args, *kwargs.values())), *kwargs]
        name = getattr(function, "__qualname__", None)
        call = name, arguments, torch.is_grad_enabled(), self._read()
        self._repeats = self._repeats + 1 if arguments and call == self._last else 0
        self._last = call
        if self._repeats > _TRACED_REPEATS:
            return False
        self._left -= 1
        return True


def _likeness(value: object) -> object:
    """Equal for arguments that cost the same. Nothing is known of an object."""
    if type(value) is torch.Tensor and not value.is_nested and not torch._C._is_tracing():
        return value.shape, value.dtype
    return value if type(value) in _PLAIN else object()
