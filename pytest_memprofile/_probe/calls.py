"""Each method's highest call, so that a rise in one shows while another is higher."""

import threading
from dataclasses import dataclass, replace

from pytest_memprofile._data.places import Sizes
from pytest_memprofile._data.profile import Call
from pytest_memprofile._meters.protocol import Account, Block, Meter
from pytest_memprofile._probe.phases import OpenPhase
from pytest_memprofile._probe.places import PlaceLog
from pytest_memprofile._probe.tensors import storages_in, tensors_in
from pytest_memprofile._probe.tracing import LARGE
from pytest_memprofile._processes import link

_FIRST_CALLS = 16  # their lines are looked up, as are those of each method's first call
_MOST_METHODS = 32
_FORWARD = ("__call__", "_wrapped_call_impl", "_call_impl")


@dataclass(frozen=True)
class OpenCall:
    name: str
    is_direct: bool
    before: set[Block] | None  # None unless its lines are to be looked up


class CallLog:
    """Of one test. Call it with the recorder's lock held."""

    def __init__(self, account: Account, phase: OpenPhase, places: PlaceLog, meter: Meter) -> None:
        self._account, self._phase, self._places = account, phase, places
        self._by_thread, self._device_type = meter.tells_threads_apart, meter.tensor_device_type
        self.running: dict[int, object] = {}  # by thread, a token of the call that it is in
        self._highest: dict[str, Call] = {}
        self._count = 0
        self._most_at_once = 1
        self._threads: set[int] = set()

    def begin(self, function: object, *, is_direct: bool) -> OpenCall | None:
        """None for a call within a call."""
        if (thread := threading.get_ident()) in self.running:
            return None
        self.running[thread] = object()
        self._threads.add(thread)
        link.calling_threads.add(thread)
        self._most_at_once = max(self._most_at_once, len(self.running))
        self._count += 1
        name, before = _name_of(function), None
        if name not in self._highest and len(self._highest) >= _MOST_METHODS:
            name = "other methods"
        if self._count <= _FIRST_CALLS or name not in self._highest:
            self._phase.take_peak_blocks()
            before = set(self._account.blocks())
        if self._by_thread or len(self.running) == 1:
            self._account.begin_call()
        return OpenCall(name, is_direct, before)

    def end(self, call: OpenCall, result: object) -> int:
        """Returns what it took and gave back."""
        self.running.pop(threading.get_ident(), None)
        peak, end = self._account.call_bytes()
        results = storages_in(tensors_in(result), self._device_type) if end >= LARGE else {}
        least = peak - max(end - sum(results.values()), 0)
        least //= 1 if self._by_thread else self._most_at_once
        known = self._highest.get(call.name) or Call(call.name, 0, 0, is_direct=call.is_direct)
        if least > known.least_bytes and call.before is not None:
            known = replace(known, places=self._places_of(call.before, peak))
        if peak > known.peak_bytes or least > known.least_bytes:
            peak_bytes, least_bytes = max(peak, known.peak_bytes), max(least, known.least_bytes)
            known = replace(known, peak_bytes=peak_bytes, least_bytes=least_bytes)
        self._highest[call.name] = known
        return peak - end

    @property
    def pooled_threads(self) -> int:
        """How many made calls. The one that set them going only waits."""
        others = self._threads - {threading.main_thread().ident}
        return max(len(others), self._most_at_once)

    def summary(self) -> tuple[Call, ...]:
        return tuple(call for _, call in sorted(self._highest.items()) if call.peak_bytes >= LARGE)

    def _places_of(self, before: set[Block], peak: int) -> Sizes:
        places = self._places.total(set(self._phase.take_peak_blocks()) - before)
        whole = max(sum(places.values()), peak, 1)  # other threads' calls may be among them
        return {name: size * peak // whole for name, size in places.items()}


def _name_of(function: object) -> str:
    name = getattr(function, "__name__", None)
    subject = getattr(function, "__self__", None) if name else function
    if hasattr(subject, "gi_code") or hasattr(subject, "cr_code"):  # a step of its function
        return str(subject.__name__)  # type: ignore[union-attr]
    method = "forward" if name in (None, *_FORWARD) else str(name)
    return method if subject is None else f"{type(subject).__name__}.{method}"
