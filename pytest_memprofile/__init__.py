"""A pytest plugin that stops LLM memory regressions at the pull request.

PYTEST_DONT_REWRITE, since an xdist worker of a gated run has imported it before pytest starts.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from pytest_memprofile._errors import (
    BaselineWarning,
    CheckWarning,
    InstanceError,
    MemoryGateFailure,
    MemprofileError,
    MemprofileWarning,
)

if TYPE_CHECKING:
    from pytest_memprofile._data.profile import Profile
    from pytest_memprofile._engines.other import Probe
    from pytest_memprofile._session.fixture import Memprofile
    from pytest_memprofile._session.handles import Instance

__all__ = [
    "BaselineWarning",
    "CheckWarning",
    "Instance",
    "InstanceError",
    "MemoryGateFailure",
    "Memprofile",
    "MemprofileError",
    "MemprofileWarning",
    "Probe",
    "Profile",
]

# Every pytest run imports this package, gated or not, so these load on first use.
_LOADED_LATE = {
    "Instance": "pytest_memprofile._session.handles",
    "Memprofile": "pytest_memprofile._session.fixture",
    "Probe": "pytest_memprofile._engines.other",
    "Profile": "pytest_memprofile._data.profile",
}


def __getattr__(name: str) -> object:
    if name not in _LOADED_LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LOADED_LATE[name]), name)
