"""Gives torch no more threads than the baseline's run had, where CPU kernels stand in.

Each thread takes scratch space of its own, so a larger machine would read as a regression.
"""

import os

import torch

from pytest_memprofile._data.messages import THREADS_VARIABLE

_before: int | None = None


def apply() -> int:
    """Returns how many there are."""
    global _before
    now, limit = torch.get_num_threads(), os.environ.get(THREADS_VARIABLE, "")
    if limit.isdecimal() and 0 < int(limit) < now:
        _before = now
        torch.set_num_threads(int(limit))
    return torch.get_num_threads()


def lift() -> None:
    global _before
    if _before is not None:
        torch.set_num_threads(_before)
    _before = None
