"""Any object that a function builds."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_memprofile._data.messages import InstanceTag
from pytest_memprofile._devices.spec import DeviceSpec

__tracebackhide__ = True  # a failing test shows its own frames and the engine's


@dataclass(frozen=True)
class FactoryEngine:
    factory: Callable[[], Any]
    fraction: float | None
    imports = ("torch", "pytest_memprofile._probe.children")

    def start(self, spec: DeviceSpec, tag: InstanceTag) -> "_Built":
        return _Built(self, spec, tag)


def join_parent(spec: DeviceSpec, parent: str) -> None:
    """In a process that such an instance has started, once that has imported torch."""
    from pytest_memprofile._probe import children

    children.join_parent(spec, parent)


class _Built:
    def __init__(self, engine: FactoryEngine, spec: DeviceSpec, tag: InstanceTag) -> None:
        from pytest_memprofile._probe.backward import claim_backward
        from pytest_memprofile._probe.children import follow_children
        from pytest_memprofile._probe.passes import count_further_passes
        from pytest_memprofile._probe.recorder import Recorder
        from pytest_memprofile._probe.tensors import modules_in
        from pytest_memprofile._probe.threads import follow_threads
        from pytest_memprofile._processes import link

        self._recorder = recorder = Recorder(spec, tag, "factory")
        self._claim_backward = claim_backward
        follow_threads(recorder)
        follow_children()
        with recorder.charged():
            recorder.bind()
        recorder.prove_meter()
        if engine.fraction is not None:
            budget = math.ceil(engine.fraction * recorder.account.device.total_bytes)
            recorder.facts.fraction, recorder.facts.budget_bytes = engine.fraction, budget
        if recorder.meter.device_used_bytes(recorder.account.device.index):
            gc.collect()  # an earlier instance's garbage would take up room
        recorder.on_change = link.connect(recorder)
        try:
            with recorder.phase("load"), recorder.backend.execution_mode():
                self.target = engine.factory()
                models = modules_in(self.target)
                recorder.track(models)
                recorder.adopt(self.target, models.values())
        except BaseException:
            recorder.closed = True
            recorder.on_change(True)
            raise
        recorder.roots = lambda: {tag.name: self.target}
        self._stop_counting = count_further_passes(recorder, models.values())

    def call_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.work(getattr(self.target, name), args, kwargs, arriving=1, direct=True)

    def run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return self.work(function, (self.target, *args), {}, arriving=1, direct=True)

    def work(
        self, function: Callable[..., Any], args: Any, kwargs: Any, *, arriving: int, direct: bool
    ) -> Any:
        recorder = self._recorder
        recorder.facts.indirect_work |= not direct
        if arriving:
            recorder.note_input(args, kwargs)
        with recorder.backend.execution_mode():
            result = recorder.call(function, args, kwargs, arriving=arriving, is_direct=direct)
        self._claim_backward(result, self._further_work)
        return result

    def _further_work(self, function: Callable[[], Any]) -> Any:
        return self.work(function, (), {}, arriving=0, direct=False)

    def close(self) -> None:
        with self._recorder.closing(collect=True):
            self._stop_counting()
            self.target = None
