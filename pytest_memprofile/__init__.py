"""A pytest plugin that stops LLM memory regressions at the pull request.

PYTEST_DONT_REWRITE, since an xdist worker of a gated run has imported it before pytest starts.
"""

from __future__ import annotations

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
    "Profile",
]


def __getattr__(name: str) -> object:
    # Every pytest run imports this package, gated or not, so these load on first use.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pytest_memprofile._data.profile import Profile
    from pytest_memprofile._session.fixture import Memprofile
    from pytest_memprofile._session.handles import Instance

    return {"Instance": Instance, "Memprofile": Memprofile, "Profile": Profile}[name]
