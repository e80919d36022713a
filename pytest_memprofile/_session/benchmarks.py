"""Works with pytest-benchmark: measures one call of the target, and none of the timed ones."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from pytest_memprofile._data.profile import Profile
from pytest_memprofile._session.fixture import GateState
from pytest_memprofile._session.handles import Instance
from pytest_memprofile._session.run_environment import RunEnvironment

_FIGURES = ("peak_bytes", "weights_bytes", "activation_bytes", "kv_cache_bytes", "budget_bytes")


def spare_timed_rounds(benchmark: Any, gate: GateState) -> None:
    """Both of the fixture's forms end in `_raw` or `_raw_pedantic`, whatever calls them."""
    if not getattr(benchmark, "enabled", False):  # the target then runs once, and is measured
        return
    raw, raw_pedantic = benchmark._raw, benchmark._raw_pedantic

    def plain(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        once = partial(target, *args, **kwargs)
        return _measured_and_timed(gate, once, partial(raw, target, *args, **kwargs))

    def pedantic(target: Callable[..., Any], **options: Any) -> Any:
        def once() -> Any:
            setup, teardown = options.get("setup"), options.get("teardown")
            given = options.get("args", ()), options.get("kwargs") or {}
            args, kwargs = (setup and setup()) or given
            result = target(*args, **kwargs)
            if teardown:
                teardown(*args, **kwargs)
            return result

        return _measured_and_timed(gate, once, partial(raw_pedantic, target, **options))

    benchmark._raw, benchmark._raw_pedantic = plain, pedantic


def _measured_and_timed(gate: GateState, once: Callable[[], Any], timed: Callable[[], Any]) -> Any:
    """If the target starts instances, the test is given the measured call's result."""
    earlier = gate.probes.clients()
    # A benchmark that has nothing to do with memory gets no further call.
    is_measured = bool(earlier) or any(not fixture._shared for fixture in gate.fixtures)
    measured = once() if is_measured else None
    if gate.probes.clients() == earlier:
        measured = None  # or it would add to the timed rounds' memory
    before = gate.probes.clients()
    with _unmeasured(gate):
        result = timed()
        has_started = gate.probes.clients() != before
    if not has_started:
        return result
    return measured if is_measured else once()


@contextlib.contextmanager
def _unmeasured(gate: GateState) -> Iterator[None]:
    """What is started inside is closed at its end, and forgotten."""
    probes, before = gate.probes, gate.probes.clients()
    started: list[Instance] = []
    gate.timed = started
    probes.tell_all("pause")
    try:
        with RunEnvironment.wanting_limits(False):
            yield
    finally:
        gate.timed = None
        for instance in reversed(started):
            instance.close()
        probes.collect("discard", lambda client: client not in before and client.has_ended)
        probes.tell_all("resume")


def add_figures(benchmark: Any, profiles: Iterable[Profile]) -> None:
    # In place: the saved record holds this very dict.
    benchmark.extra_info["memprofile"] = {
        profile.key: {
            "device": profile.device,
            **{name: getattr(profile, name) for name in _FIGURES},
        }
        for profile in profiles
    }
