"""`Probe`: how an engine other than vLLM has its workers measured. See docs/engines.md."""

import contextlib
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal, TypeVar, get_args

from torch import nn

from pytest_memprofile._data.messages import InstanceTag
from pytest_memprofile._devices.spec import spec_from_environment
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.sites import describe_line
from pytest_memprofile._probe.engine import EngineProbe
from pytest_memprofile._probe.recorder import Recorder
from pytest_memprofile._probe.tensors import modules_in
from pytest_memprofile._processes import link

StartUpPhase = Literal["init", "load", "profile_run", "kv_cache", "warm_up"]
T = TypeVar("T")

_IN_ORDER: tuple[StartUpPhase, ...] = get_args(StartUpPhase)


class Probe:
    """Measures one worker of an engine. Outside a gated run, every method only does the work.

    Args:
        worker: The object that holds the model and the KV cache. Reports name holders from it.
        name: What reports and baselines call the instance.
        fraction: The share of the device that the worker may hold.
        rank: The worker's number, where an engine has several.
        engine_id: The same text in all of one engine's workers. One worker needs none.
    """

    def __init__(
        self, worker: object, name: str, *, fraction: float, rank: int = 0, engine_id: str = ""
    ) -> None:
        if not (isinstance(fraction, int | float) and 0 < fraction <= 1):
            raise MemprofileError(f"fraction must be above 0 and at most 1, not {fraction!r}")
        if rank and not engine_id:
            raise MemprofileError("give every rank of an engine the same engine_id")
        self._fraction, self._remaining = fraction, list(_IN_ORDER)
        self._available: int | None = None
        self._probe: EngineProbe | None = None
        if link.is_switched_on() and (spec := spec_from_environment()):
            recorder = Recorder(spec, InstanceTag(engine_id or uuid.uuid4().hex, name), "other")
            recorder.facts = replace(recorder.facts, rank=rank, observed=True, fraction=fraction)
            recorder.roots = lambda: {"worker": worker}
            self._probe = EngineProbe(recorder, leads=rank == 0)

    @contextlib.contextmanager
    def phase(self, name: StartUpPhase) -> Iterator[None]:
        """Put this around each step of start-up, in order. An engine may lack the middle two."""
        self._advance_to(name)
        if (probe := self._probe) is None:
            yield
            return
        recorder = probe.recorder
        try:
            with probe.choosing_device() if name == "init" else recorder.phase(name):
                yield
            with recorder.measuring(f"could not measure the worker after {name}"):
                self._after(name, probe)
        finally:
            recorder.on_change(True)
            if name == "warm_up" or recorder.facts.raised:
                probe.end_start_up()

    def sized_kv_cache(self, size_bytes: int) -> None:
        """Call after the profile run, with what the engine's arithmetic leaves for the cache."""
        if self._remaining != ["kv_cache", "warm_up"]:
            raise MemprofileError("call sized_kv_cache just after the phase profile_run")
        self._available = size_bytes
        if probe := self._probe:
            caller = sys._getframe(1)
            line = describe_line(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
            with probe.recorder.measuring("could not measure the sizing"):
                probe.note_sizing(size_bytes, available_bytes=size_bytes, line=line)

    def step(self, function: Callable[..., T], /, *args: Any, new_requests: int = 1) -> T:
        """Run `function(*args)` as one step of serving, with which so many requests begin."""
        if self._remaining:
            raise MemprofileError("a step comes after the phase warm_up, which may be empty")
        if self._probe is None:
            return function(*args)
        result: T = self._probe.serve(function, args, {}, new_requests)
        return result

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Put this around what frees the worker's memory."""
        if self._probe is None:
            yield
            return
        recorder = self._probe.recorder
        self._probe.end_start_up()
        with recorder.closing(collect=True), recorder.charged():
            yield
        recorder.on_change(True)

    def _advance_to(self, name: StartUpPhase) -> None:
        at = self._remaining.index(name) if name in self._remaining else None
        if at is None or {"init", "load"}.intersection(self._remaining[:at]):
            raise MemprofileError(
                f"{name!r} is not the next phase; they are {', '.join(_IN_ORDER)}, each once"
            )
        del self._remaining[: at + 1]

    def _after(self, name: StartUpPhase, probe: EngineProbe) -> None:
        recorder = probe.recorder
        if name == "init":
            probe.note_budget(self._fraction)
            probe.note_device()
        elif name == "load":
            models: dict[str, nn.Module] = modules_in(recorder.roots()["worker"])
            recorder.track(models)
        elif name == "kv_cache":
            probe.note_kv_cache(sys.maxsize if self._available is None else self._available)
