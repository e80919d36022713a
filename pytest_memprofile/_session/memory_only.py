"""--memprofile-memory-only: tells a test's own failure, which does not count, from an engine's."""

import traceback
from collections.abc import Iterable, Iterator

import pytest

from pytest_memprofile._data.profile import Profile
from pytest_memprofile._errors import MemprofileError, NoWeights

SKIPPED = "memprofile cannot simulate this test"

_ENGINE_PACKAGES = {"vllm", "vllm_ascend", "torch_npu"}
# How the clients of a server say that it has died or hung.
_LOST_SERVER = {
    *("ConnectionError", "ClientConnectionError", "TransportError", "APIConnectionError"),
    *("TimeoutError", "Timeout", "TimeoutExpired", "InternalServerError"),
}


def is_tests_own(error: BaseException, profiles: Iterable[Profile]) -> bool:
    """Whether the test's engines started and served, and only the test disliked the result."""
    profiles = list(profiles)
    if not profiles or any(profile.raised or profile.errors for profile in profiles):
        return False
    return not any(map(_is_engines, _causes(error)))


def missing_weights(error: BaseException) -> list[str]:
    return [str(cause) for cause in _causes(error) if isinstance(cause, NoWeights)]


def _is_engines(error: BaseException) -> bool:
    if isinstance(error, MemprofileError):
        return not isinstance(error, NoWeights)
    if isinstance(error, pytest.fail.Exception) and str(error).startswith("Timeout"):
        return True  # from pytest-timeout
    if _LOST_SERVER & {kind.__name__ for kind in type(error).__mro__}:
        return True
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}
    # An instance in its own process sends its traceback as text.
    sent = str(error) if type(error).__name__ == "ChildTraceback" else ""
    return any(name in packages or f"/{name}/" in sent for name in _ENGINE_PACKAGES)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
