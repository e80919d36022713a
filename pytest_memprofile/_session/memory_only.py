"""--memprofile-memory-only: tells a test's own failure, which does not count, from an engine's."""

import traceback
from collections.abc import Iterable, Iterator

import pytest

from pytest_memprofile._data.profile import Profile
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError, NoWeights
from pytest_memprofile._simulation.refusals import missing_for_lack_of_cann

# An error that came through one of these was raised by a model or its engine.
_ENGINE_PACKAGES = ("vllm", "vllm_ascend", "torch_npu", "torch.nn")
# How the clients of a server say that it has died or hung.
_LOST_SERVER = {
    *("ConnectionError", "ClientConnectionError", "TransportError", "APIConnectionError"),
    *("TimeoutError", "Timeout", "TimeoutExpired", "InternalServerError"),
}


def is_tests_own(error: BaseException, profiles: Iterable[Profile]) -> bool:
    """Whether the test's engines started and served, and only the test disliked the result."""
    profiles = list(profiles)
    if not profiles or any(p.raised or p.died or p.errors for p in profiles):
        return False
    return not any(map(_is_engines, _causes(error)))


def not_simulated(error: BaseException, spec: DeviceSpec, *, has_engines: bool) -> list[str]:
    """What the test asked for that a virtual device cannot give it."""
    reasons = [str(cause) for cause in _causes(error) if isinstance(cause, NoWeights)]
    if spec.driver == "ascend":
        reasons += filter(None, (missing_for_lack_of_cann(str(cause)) for cause in _causes(error)))
    if spec.dry_run and not has_engines and _came_through(error, ["torch.testing"]):
        reasons.append("it starts no engine, and compares values that a dry run does not compute")
    return reasons


def _is_engines(error: BaseException) -> bool:
    if isinstance(error, MemprofileError):
        return not isinstance(error, NoWeights)
    if isinstance(error, pytest.fail.Exception) and str(error).startswith("Timeout"):
        return True  # from pytest-timeout
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if kinds & {*_LOST_SERVER, "OutOfMemoryError"}:
        return True
    if "VLLMValidationError" in kinds:
        return False  # a sound engine turned a request down, as for a stand-in tokenizer's length
    return _came_through(error, _ENGINE_PACKAGES)


def _came_through(error: BaseException, packages: Iterable[str]) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = {f"{frame.f_globals.get('__name__')}." for frame in frames}
    # An instance in its own process sends its traceback as text.
    sent = str(error) if type(error).__name__ == "ChildTraceback" else ""
    return any(
        f"/{name.replace('.', '/')}/" in sent or any(m.startswith(f"{name}.") for m in modules)
        for name in packages
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
