"""What the fixture returns."""

from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

from pytest_memprofile._data.messages import Claim
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._errors import InstanceError
from pytest_memprofile._processes import Placement
from pytest_memprofile._processes.contacts import Contact, RemoteContact
from pytest_memprofile._processes.engine import Resident

__tracebackhide__ = True  # a failing test shows its own frames and the engine's

T = TypeVar("T")


class Instance:
    """A running instance. Calls, method calls and attributes are those of the object itself."""

    def __init__(self, claim: Claim, placement: Placement, contacts: list[Contact]) -> None:
        self._claim, self._placement, self._contacts = claim, placement, contacts
        self._methods = {"__call__"}

    @property
    def name(self) -> str:
        return self._claim.name

    @property
    def profile(self) -> Profile:
        """The figures so far, of rank 0."""
        return self.profiles[0]

    @property
    def profiles(self) -> list[Profile]:
        """The figures so far, of every rank."""
        readings = [contact.ask("peek") for contact in self._contacts]
        return sorted((r.profile for r in readings if r), key=lambda profile: profile.rank)

    def run(self, function: Callable[..., T], /, *args: Any) -> T:
        """Call `function(the_object, *args)` where the object lives."""
        name = getattr(function, "__name__", "a function")
        result: T = self._send(f"running {name}", _run, function, args)
        return result

    def close(self) -> None:
        """Free the instance. The fixture does so for any that the test leaves open."""
        if not self._placement.alive:
            return
        remote = [contact for contact in self._contacts if isinstance(contact, RemoteContact)]
        try:
            self._placement.send("closing", _close)
            for contact in remote:
                contact.conclude()
        except BaseException:
            self._placement.end(patient=False)
            raise
        survivors = self._placement.end(patient=True)
        if remote:
            remote[0].add_survivors(survivors)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{name} is not forwarded; read it with .run(fn)")
        if name not in self._methods:
            is_method, value = self._send(f"reading {name}", _look_up, name)
            if not is_method:
                return value
            self._methods.add(name)
        return partial(self._call, name)

    def __enter__(self) -> "Instance":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<instance {self.name!r}{'' if self._placement.alive else ', closed'}>"

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._send(f"running {method}", _call_method, method, args, kwargs)

    def _send(self, doing: str, function: Callable[..., Any], *args: Any) -> Any:
        if not self._placement.alive:
            raise InstanceError(f"{self.name} has been closed, or has died; start another")
        return self._placement.send(doing, function, *args)


def _run(resident: Resident, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return resident.run(function, args)


def _call_method(resident: Resident, name: str, args: Any, kwargs: Any) -> Any:
    return resident.call_method(name, args, kwargs)


def _look_up(resident: Resident, name: str) -> tuple[bool, Any]:
    value = getattr(resident.target, name)
    return (True, None) if callable(value) else (False, value)


def _close(resident: Resident) -> None:
    resident.close()
