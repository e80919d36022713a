"""Where instances live, and the channel from their probes to the gate."""

from collections.abc import Callable
from typing import Any, Protocol

from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._processes.engine import Engine


class Placement(Protocol):
    is_local: bool  # the instance's objects are in this process

    @property
    def alive(self) -> bool: ...

    def start(self, engine: Engine, spec: DeviceSpec) -> None: ...

    def send(self, doing: str, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function(started, *args)` where the instance lives. `doing` is for errors."""

    def do_last_work(self) -> None:
        """Have the instance do what it has offered to. The test's timeout does not apply."""

    def end(self, *, patient: bool) -> tuple[str, ...]:
        """End the instance's processes, and name those that would have stayed."""
