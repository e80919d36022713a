"""What any engine's worker is measured for. A subclass finds the moments in its engine."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

from pytest_memprofile._data.messages import Command, Reading
from pytest_memprofile._data.profile import Phase, Sizing
from pytest_memprofile._probe.layers import summarise
from pytest_memprofile._probe.recorder import Recorder
from pytest_memprofile._probe.start_lock import StartLock
from pytest_memprofile._processes import link


class EngineProbe:
    def __init__(self, recorder: Recorder, *, leads: bool) -> None:
        """The worker that `leads` waits for other engines' start-ups. Its peers wait for it."""
        self.recorder, self._leads = recorder, leads
        self._start_lock = StartLock()
        self._others_before = 0

    def ask(self, command: Command) -> Reading:
        reading = self.recorder.ask(command)
        if command in ("take", "discard") and not reading.starting:
            self.end_start_up()  # the engine may have given up between two phases
        return reading

    @contextlib.contextmanager
    def choosing_device(self) -> Iterator[None]:
        """The phase `init`. The gate is told only then, since a report names the device."""
        recorder = self.recorder
        if self._leads and not self._start_lock.acquire():
            recorder.note("it started while another engine was still starting")
        try:
            with recorder.phase("init"):
                try:
                    yield
                finally:
                    with recorder.measuring("could not read the device"):
                        recorder.account.bind(owns_process=os.getpid() not in link.local_gate)
        finally:
            recorder.prove_meter()
            recorder.on_change = link.connect(self)

    def note_device(self) -> None:
        """Call after `init`. What the driver has taken by now is outside the budget."""
        self.recorder.facts.driver_bytes = self.recorder.account.usage().outside_torch
        self._others_before = self._others()

    def note_budget(self, fraction: float) -> None:
        budget = math.ceil(self.recorder.account.device.total_bytes * fraction)
        self.recorder.facts.fraction, self.recorder.facts.budget_bytes = fraction, budget

    def note_sizing(self, uncharged: int, *, before_first_look: int = 0, **details: Any) -> None:
        """Call after the profile run, with what the engine's arithmetic left of its budget."""
        recorder = self.recorder
        facts, usage = recorder.facts, recorder.account.usage()
        assert facts.budget_bytes is not None
        # The allocator's idle cache is the engine's own too, whatever its arithmetic calls it.
        outside = usage.on_device - usage.requested - facts.driver_bytes
        outside += before_first_look + recorder.process.on_device()
        facts.sizing = Sizing(
            charged_bytes=facts.budget_bytes - uncharged,
            own_bytes=self.last_phase().peak_bytes + outside,
            others_before_bytes=self._others_before,
            others_after_bytes=self._others(),
            **details,
        )

    def note_kv_cache(self, planned: int) -> None:
        """What its phase took beyond the plan is not cache, and `peak` should see it."""
        phase = self.last_phase()
        made = max(phase.end_bytes - phase.start_bytes, 0)
        self.recorder.facts.kv_cache_bytes = min(made, planned)

    def end_start_up(self) -> None:
        self._start_lock.release()

    def serve(self, step: Callable[..., Any], args: Any, kwargs: Any, arriving: int) -> Any:
        try:
            return self.recorder.call(step, args, kwargs, arriving=arriving)
        except Exception as error:  # it ends the engine, and the test may only see an HTTP status
            self.recorder.facts.died = summarise(error)
            self.recorder.on_change(True)
            raise

    def last_phase(self) -> Phase:
        return self.recorder.ask("peek").profile.phases[-1]

    def _others(self) -> int:
        account = self.recorder.account
        own = account.usage().on_device + self.recorder.process.on_device()
        return max(self.recorder.meter.device_used_bytes(account.device.index) - own, 0)
