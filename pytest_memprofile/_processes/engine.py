"""What a placement runs. An engine says how an instance is built, called and closed."""

from collections.abc import Callable
from typing import Any, Protocol

from pytest_memprofile._data.messages import InstanceTag
from pytest_memprofile._devices.spec import DeviceSpec


class StartedInstance(Protocol):
    """A started instance, in the process where it lives."""

    target: Any

    def call_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any: ...

    def close(self) -> None: ...


class InstanceWithParts(StartedInstance, Protocol):
    """One whose work is measured only where it is called, so that its parts must be followed."""

    def work(
        self, function: Callable[..., Any], args: Any, kwargs: Any, *, arriving: int, direct: bool
    ) -> Any:
        """Call anything as the instance's work. `direct` is a call on the handle itself."""


class Engine(Protocol):
    """A picklable recipe for an instance."""

    @property
    def imports(self) -> tuple[str, ...]:
        """Slow imports, which a placement may do ahead of time."""

    def start(self, spec: DeviceSpec, tag: InstanceTag) -> StartedInstance: ...
