"""A process that exists for one instance is that instance's, whatever method or thread allocates.

This is the part that none of its phases or calls has, such as a worker extension's.
"""

from dataclasses import replace

from pytest_memprofile._data.places import OTHER, Place, Sizes
from pytest_memprofile._data.profile import REST_OF_PROCESS, REST_OF_START_UP, Call, Refusal
from pytest_memprofile._data.sections import added
from pytest_memprofile._meters.protocol import Meter
from pytest_memprofile._probe.holders import Roots
from pytest_memprofile._probe.tracing import LARGE
from pytest_memprofile._probe.unowned import Unowned


class RestOfProcess:
    def __init__(self, meter: Meter | None) -> None:
        """With no meter, the process is not the instance's, and this has nothing."""
        # It allocates little as a rule, so even the smallest block can have its line.
        # A worker's constructor comes before its probe.
        self.memory = (
            Unowned(meter, REST_OF_PROCESS, from_the_start=True, trace_from=1) if meter else None
        )
        self._start_up = self._serving = self._before_workload = Call("", 0, 0)
        self.kept_bytes = 0
        self.refusals: tuple[Refusal, ...] = ()
        self.places: dict[str, Place] = {}

    @property
    def calls(self) -> tuple[Call, ...]:
        return tuple(call for call in (self._start_up, self._serving) if call.peak_bytes >= LARGE)

    def on_device(self) -> int:
        return self.memory.on_device() if self.memory else 0

    def end_start_up_phase(self) -> None:
        if memory := self.memory:
            if (highest := memory.highest()).peak_bytes > self._start_up.peak_bytes:
                self._start_up = replace(highest, name=REST_OF_START_UP)
            self._note(memory)
            memory.begin_again()

    def sample(self, roots: Roots) -> bool:
        """Whether it has taken more than it held when the test began."""
        if not (memory := self.memory):
            return False
        self._serving, held = memory.highest(), self.kept_bytes
        if has_grown := self._serving.peak_bytes >= held + LARGE:
            memory.describe(roots)
        self._note(memory)
        return has_grown

    def next_test(self) -> None:
        if memory := self.memory:
            memory.begin_again()
            self._serving, self.kept_bytes, self.refusals = Call("", 0, 0), memory.held_bytes(), ()

    def begin_workload(self) -> None:
        if memory := self.memory:
            memory.begin_again()
            self._before_workload = memory.highest()

    def during_workload(self) -> tuple[Sizes, dict[str, Place]]:
        if not (memory := self.memory):
            return {}, {}
        before, now = self._before_workload, memory.highest()
        named = {n: s for n, s in added(now.places, less=[before.places]).items() if s > 0}
        rest = now.peak_bytes - before.peak_bytes - sum(named.values())
        return added(named, {OTHER: rest}), memory.places

    def close(self) -> None:
        memory, self.memory = self.memory, None
        if memory:
            memory.close()

    def _note(self, memory: Unowned) -> None:
        self.kept_bytes = max(self.kept_bytes, memory.held_bytes())
        self.refusals, self.places = memory.refusals or self.refusals, memory.places
