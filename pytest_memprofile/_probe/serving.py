"""One test's use of an instance: its requests, its calls, its sleeps and its weight updates."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_memprofile._data.profile import Phase, PhaseName
from pytest_memprofile._probe.calls import CallLog, OpenCall
from pytest_memprofile._probe.host_memory import HostShare
from pytest_memprofile._probe.requests import RequestLog
from pytest_memprofile._probe.tracing import TracedCalls


@dataclass
class ServingLog:
    host: HostShare
    requests: RequestLog | None = None
    calls: CallLog | None = None
    traced_calls: TracedCalls | None = None
    repeats: dict[PhaseName, RequestLog] = field(default_factory=dict)
    has_input: bool = False
    test_has_returned: bool = False
    # The highest of each kind: by name, and by whether all of the KV cache was awake.
    _highest: dict[tuple[PhaseName, bool], Phase] = field(default_factory=dict)

    def begin_call(
        self, function: Callable[..., Any], arriving: int, *, is_direct: bool
    ) -> OpenCall | None:
        if self.requests is None:  # a phase of warm-up is calling
            return None
        if arriving:
            self.requests.arrive(arriving)
        if self.calls is None:
            return None
        self.requests.begin_call()
        return self.calls.begin(function, is_direct=is_direct)

    def add_nested(self, phase: Phase) -> None:
        key = phase.name, phase.kv_cache_bytes is None
        if key not in self._highest or phase.peak_bytes > self._highest[key].peak_bytes:
            self._highest[key] = phase

    def nested_phases(self, base_bytes: int) -> list[Phase]:
        repeats = {name: log.summary(base_bytes) for name, log in self.repeats.items()}
        return [replace(p, repeats=repeats.pop(p.name, None)) for p in self._highest.values()]

    def series(self) -> list[RequestLog]:
        """Of all the work that should not grow as it is repeated."""
        return [*([self.requests] if self.requests else []), *self.repeats.values()]
