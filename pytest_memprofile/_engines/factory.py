"""Any object that a function builds."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_memprofile._data.messages import Claim
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._simulation import execution_mode

__tracebackhide__ = True  # a failing test shows its own frames and the engine's


@dataclass(frozen=True)
class FactoryEngine:
    factory: Callable[[], Any]
    fraction: float | None
    imports = ("torch", "pytest_memprofile._probe.recorder")

    def start(self, spec: DeviceSpec, claim: Claim) -> "_Built":
        return _Built(self, spec, claim)


class _Built:
    def __init__(self, engine: FactoryEngine, spec: DeviceSpec, claim: Claim) -> None:
        from pytest_memprofile._probe.recorder import Recorder
        from pytest_memprofile._probe.tensors import modules_in
        from pytest_memprofile._processes import link

        self._spec = spec
        self._recorder = recorder = Recorder(spec, claim, "factory")
        with recorder.charged():
            recorder.bind()
        recorder.prove_meter()
        if engine.fraction is not None:
            budget = math.ceil(engine.fraction * recorder.account.device.total_bytes)
            recorder.facts.update(fraction=engine.fraction, budget_bytes=budget)
        if recorder.meter.device_used_bytes(recorder.account.device.index):
            gc.collect()  # an earlier instance's garbage would take up room
        recorder.on_change = link.connect(recorder)
        try:
            with recorder.phase("load"), execution_mode(spec):
                self.target = engine.factory()
                recorder.track(modules_in(self.target), adopt=True)
        except BaseException:
            recorder.closed = True
            recorder.on_change(True)
            raise
        recorder.roots = lambda: {claim.name: self.target}

    def call_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._request(getattr(self.target, name), args, kwargs)

    def run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return self._request(function, (self.target, *args), {})

    def close(self) -> None:
        with self._recorder.closing(collect=True):
            self.target = None

    def _request(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._recorder.note_input(args, kwargs)
        with execution_mode(self._spec):
            return self._recorder.call(function, args, kwargs, arriving=1)
