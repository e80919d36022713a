"""A pytest plugin that stops LLM memory regressions at the pull request."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_memprofile._data.profile import Profile
    from pytest_memprofile._errors import InstanceError, MemoryGateFailure, MemprofileError
    from pytest_memprofile._session.fixture import Memprofile
    from pytest_memprofile._session.handles import Instance

__all__ = [
    "Instance",
    "InstanceError",
    "MemoryGateFailure",
    "Memprofile",
    "MemprofileError",
    "Profile",
]

_HOMES = {
    "Instance": "_session.handles",
    "InstanceError": "_errors",
    "MemoryGateFailure": "_errors",
    "Memprofile": "_session.fixture",
    "MemprofileError": "_errors",
    "Profile": "_data.profile",
}


def __getattr__(name: str) -> object:
    # Every pytest run imports this package, gated or not, so its names load on first use.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
