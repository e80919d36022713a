"""--memprofile-memory-only: tells a test's own failure, which does not count, from an engine's."""

import re
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

import pytest

from pytest_memprofile._backends import backend_of
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._engines import AROUND_INSTANCES
from pytest_memprofile._errors import MemprofileError, NoWeights
from pytest_memprofile._processes.transport import ChildTraceback

# An error that came through one of these was raised by a model or its engine.
_ENGINE_PACKAGES = ("vllm", "vllm_ascend", "torch_npu", "torch.nn")
_SENT_FRAME = re.compile(r'^[ |]*File "(.*)", line \d+, in (.*)$', re.MULTILINE)
# How the clients of a server say that it has died or hung.
_LOST_SERVER = {
    *("ConnectionError", "ClientConnectionError", "TransportError", "APIConnectionError"),
    *("TimeoutError", "Timeout", "TimeoutExpired", "InternalServerError"),
}


def is_tests_own(error: BaseException, profiles: Iterable[Profile]) -> bool:
    """Whether the test's engines started and served, and only the test disliked the result."""
    profiles = list(profiles)
    has_engines = any(profile.is_instance for profile in profiles)
    if not has_engines or any(p.raised or p.died or p.errors for p in profiles):
        return False
    return not any(map(_is_engines, _causes(error)))


def where_it_stopped(error: BaseException, module: Path) -> str:
    """The last line of the test's module that the error came through, and the error."""
    said = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if Path(frame.f_code.co_filename) == module]
    return f"{module.name}:{lines[-1]}: {said}" if lines else said


def not_simulated(error: BaseException, spec: DeviceSpec, *, has_engines: bool) -> list[str]:
    """What the test asked for that a virtual device cannot give it."""
    reasons = [str(cause) for cause in _causes(error) if isinstance(cause, NoWeights)]
    reasons += filter(None, map(backend_of(spec).not_simulated, map(str, _causes(error))))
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
    return _came_through(error, _ENGINE_PACKAGES) or _is_from_an_instance(error)


def _is_from_an_instance(error: BaseException) -> bool:
    frames = _frames(error)
    ours = [at for at, (path, _) in enumerate(frames) if _is_in(path, AROUND_INSTANCES)]
    if not ours:
        return False
    # The function that a test gives to `run` is the test's own, unlike what that function calls.
    is_run = any(frames[at][1] == "run" for at in ours)
    return not (is_run and ours[-1] == len(frames) - 2)


def _came_through(error: BaseException, packages: Iterable[str]) -> bool:
    return any(_is_in(path, packages) for path, _ in _frames(error))


def _is_in(path: str, packages: Iterable[str]) -> bool:
    return any(f"/{name.replace('.', '/')}/" in path for name in packages)


def _frames(error: BaseException) -> list[tuple[str, str]]:
    """Each one's module, as a path, and its function. Outermost first."""
    frames = [
        (f"/{frame.f_globals.get('__name__')}/".replace(".", "/"), frame.f_code.co_name)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if isinstance(error.__cause__, ChildTraceback):  # from an instance in its own process
        frames += _SENT_FRAME.findall(str(error.__cause__))
    return frames


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
