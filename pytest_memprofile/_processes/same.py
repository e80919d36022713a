"""An instance in pytest's own process."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from pytest_memprofile._data.messages import InstanceTag
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._environment import changed_environment
from pytest_memprofile._errors import InstanceError
from pytest_memprofile._processes import last_work
from pytest_memprofile._processes.engine import Engine, StartedInstance

__tracebackhide__ = True  # a failing test shows its own frames and the engine's


class SameProcess:
    is_local = True

    def __init__(self, tag: InstanceTag, env: Mapping[str, str], timeout: float | None) -> None:
        self._tag, self._env, self._timeout = tag, env, timeout
        self._started: StartedInstance | None = None

    def start(self, engine: Engine, spec: DeviceSpec) -> None:
        def keep(_: None) -> None:
            self._started = engine.start(spec, self._tag)

        self.send("starting", keep)

    @property
    def alive(self) -> bool:
        return self._started is not None

    def send(self, doing: str, function: Callable[..., Any], *args: Any) -> Any:
        began = time.monotonic()
        with changed_environment(self._env):
            result = function(self._started, *args)
        if self._timeout is not None and time.monotonic() - began > self._timeout:
            raise InstanceError(
                f"{self._tag.name} took more than {self._timeout:g} s {doing}; raise `timeout`. "
                'Only process="separate" can be stopped part-way.'
            )
        return result

    def do_last_work(self) -> None:
        with changed_environment(self._env):
            last_work.do_in_process(self._tag.engine_id)

    def end(self, *, patient: bool) -> tuple[str, ...]:
        self._started = None
        return ()
