"""What the fixture returns."""

from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

from pytest_memprofile._data.messages import InstanceTag
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._processes import part_access
from pytest_memprofile._processes.clients import ProbeClient, RemoteClient
from pytest_memprofile._processes.engine import StartedInstance
from pytest_memprofile._session.proxies import (
    Channel,
    Part,
    Proxy,
    compile_in_instance,
    make,
    part_of,
)

__tracebackhide__ = True  # a failing test shows its own frames and the engine's

T = TypeVar("T")

_RESERVED = ("name", "profile", "profiles", "run", "close", "__enter__")


class Instance:
    """A running instance. Calls, method calls and attributes are those of the object itself."""

    def __init__(self, tag: InstanceTag, channel: Channel, clients: list[ProbeClient]) -> None:
        self._tag, self._channel, self._clients = tag, channel, clients
        self._methods = {"__call__"}

    @property
    def name(self) -> str:
        """What reports and baselines call it."""
        return self._tag.name

    @property
    def profile(self) -> Profile:
        """The figures so far, of rank 0."""
        return self.profiles[0]

    @property
    def profiles(self) -> list[Profile]:
        """The figures so far, of every rank."""
        self._channel.on_use()
        readings = [client.ask("peek") for client in self._clients]
        return sorted((r.profile for r in readings if r), key=lambda profile: profile.rank)

    def run(self, function: Callable[..., T], /, *args: Any) -> T:
        """Call `function(the_object, *args)` where the object lives.

        Args:
            function: What it allocates is the instance's. Its result is returned.
            *args: Passed to it, after the object.
        """
        result: T = self._channel.send(_running(function), _run, function, args)
        return result

    def close(self) -> None:
        """Free the instance. The fixture does so for any that the test leaves open."""
        placement = self._channel.placement
        if not placement.alive:
            return
        remote = [client for client in self._clients if isinstance(client, RemoteClient)]
        try:
            self._channel.before_close()
            placement.do_last_work()
            placement.send("closing", _close)
            for client in remote:
                client.conclude()
        except BaseException:
            placement.end(patient=False)
            raise
        survivors = placement.end(patient=True)
        if remote:
            remote[0].add_survivors(survivors)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{name} is not forwarded; read it with .run(fn)")
        if name not in self._methods:
            is_method, value = self._channel.send(f"reading {name}", _look_up, name)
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
        return f"<instance {self.name!r}{'' if self._channel.placement.alive else ', closed'}>"

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._channel.send(f"running {method}", _call_method, method, args, kwargs)


class _Following(Instance, Proxy):
    """The handle of an instance whose parts are followed. It is a proxy of the object too."""

    def run(self, function: Callable[..., T], /, *args: Any) -> T:
        channel = self._channel
        args = part_access.map_items(args, channel.outgoing)
        result: T = channel.received(
            channel.send(_running(function), part_access.run, function, args)
        )
        return result

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return part_of(self).call(method, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not self._channel.placement.is_local:
            return Instance.__getattr__(self, name)
        return Proxy.__getattr__(self, name)

    def __bool__(self) -> bool:
        return True

    __eq__, __hash__, __str__ = object.__eq__, object.__hash__, object.__str__


def following(plain: Instance) -> Instance:
    """A handle of the same instance, which follows the parts that it gives out."""
    channel = plain._channel
    reference = channel.placement.send("starting", part_access.describe, _RESERVED)
    part = Part(channel, reference, direct=True)
    if channel.placement.is_local:
        part.type = part.apply(type)
        compile_in_instance.apply()
    handle: Instance = make(_Following, part, reference.special)
    vars(handle).update(vars(plain))
    # What a method returns must not lose its own `run` or `close` to the handle's.
    itself = make(Proxy, part, reference.special) if reference.is_shadowed else handle
    channel.itself = lambda: itself
    return handle


def _running(function: object) -> str:
    return f"running {getattr(function, '__name__', 'a function')}"


def _run(started: StartedInstance, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return started.run(function, args)


def _call_method(started: StartedInstance, name: str, args: Any, kwargs: Any) -> Any:
    return started.call_method(name, args, kwargs)


def _look_up(started: StartedInstance, name: str) -> tuple[bool, Any]:
    value = getattr(started.target, name)
    return (True, None) if callable(value) else (False, value)


def _close(started: StartedInstance) -> None:
    part_access.release_parts(started, None)
    started.close()
