"""Stands in for an instance's parts, so that all that is done with them is the instance's work."""

import asyncio
import contextlib
import copy
import functools
import operator
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from functools import partial
from types import FrameType
from typing import Any

from pytest_memprofile._errors import InstanceError
from pytest_memprofile._patching import wrapping
from pytest_memprofile._processes import Placement, link, part_access, steps
from pytest_memprofile._processes.part_access import Local, Method, Mixed, PartReference, Remote

__tracebackhide__ = True  # a failing test shows its own frames and the engine's

_POLL_SECONDS = 0.005
_OWN = "__memprofile__"  # a proxy's one attribute, since every other name is its object's


class Channel:
    """The way to one instance, for its handle and for all proxies of its parts."""

    def __init__(self, name: str, placement: Placement, on_use: Callable[[], None]) -> None:
        self.name, self.placement, self.on_use = name, placement, on_use
        self.itself: Callable[[], Any] = lambda: None  # what a method that returns self gives
        self._proxies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._dropped: list[int] = []
        self._futures: dict[Future[Any], Remote] = {}
        self._polling = threading.Lock()
        self._poller: threading.Thread | None = None

    def send(self, doing: str, function: Callable[..., Any], *args: Any) -> Any:
        if not self.placement.alive:
            raise InstanceError(f"{self.name} has been closed, or has died; start another")
        self.on_use()
        link.calling_threads.add(threading.get_ident())
        self.release_parts()
        return self.placement.send(doing, function, *args)

    def release_parts(self) -> None:
        """Let the instance's process free the parts that the test has dropped."""
        if self._dropped and self.placement.alive:
            keys = [self._dropped.pop() for _ in range(len(self._dropped))]
            self.placement.send("freeing results", part_access.release_parts, keys)

    def before_close(self) -> None:
        """Results stay usable after the instance's process has ended, if they can be copied."""
        self._poll()
        for proxy in list(self._proxies.values()):
            part = part_of(proxy)
            if isinstance(part.held, Remote) and part.is_copyable:
                with contextlib.suppress(Exception):
                    part.held = Local(part.apply(_same))

    def received(self, value: Any, *, direct: bool = False) -> Any:
        if type(value) is Mixed:
            return part_access.map_items(value.items, self.received)
        if type(value) is not PartReference:
            return value
        if value.held is None:
            return self.itself()
        if isinstance(value.held, Remote):
            weakref.finalize(value.held, self._dropped.append, value.held.key)
        part = Part(self, value, direct=direct)
        if value.kind == "generator":
            return steps.generator(part.call)
        if value.kind == "async_generator":
            return steps.async_generator(part.call)
        if value.kind == "coroutine":
            return part.awaited(value.is_a_request)
        if value.kind == "future":
            return self._future_for(value.held)
        if (proxy := self._proxies.get(value.identity)) is None:
            proxy = self._proxies[value.identity] = make(Proxy, part, value.special)
        return proxy

    def outgoing(self, value: Any) -> Any:
        if not issubclass(type(value), Proxy):
            return value
        part = part_of(value)
        return part.held if part.channel is self and part.held else value

    def _future_for(self, remote: Remote) -> Future[Any]:
        future: Future[Any] = Future()
        with self._polling:
            self._futures[future] = remote
            if self._poller is None:
                self._poller = threading.Thread(target=self._keep_polling, name="memprofile")
                self._poller.daemon = True
                self._poller.start()
        return future

    def _keep_polling(self) -> None:
        while True:
            self._poll()
            with self._polling:
                if not self._futures:
                    self._poller = None
                    return
            time.sleep(_POLL_SECONDS)

    def _poll(self) -> None:
        pending = dict(self._futures)
        done = [True] * len(pending)  # if it cannot be asked, each future is told why
        with contextlib.suppress(Exception):
            if pending and self.placement.alive:
                done = self.placement.send("working", part_access.are_done, list(pending.values()))
        for (future, remote), is_done in zip(pending.items(), done, strict=True):
            if (is_done or future.cancelled()) and self._futures.pop(future, None) is not None:
                with contextlib.suppress(InvalidStateError):  # the test has cancelled it
                    self._resolve(future, remote)

    def _resolve(self, future: Future[Any], remote: Remote) -> None:
        try:
            if future.cancelled():
                self.send("cancelling", part_access.apply, remote, Future.cancel, ())
                return
            result = self.received(self.send("working", part_access.outcome, remote))
        except CancelledError:
            future.cancel()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)


class Part:
    """One object of an instance's."""

    def __init__(self, channel: Channel, reference: PartReference, *, direct: bool) -> None:
        self.channel, self.held, self.is_copyable = channel, reference.held, reference.is_copyable
        self.type = (
            type(reference.held.value)
            if isinstance(reference.held, Local)
            else _class_of(reference)
        )
        self._direct = direct  # it is the instance's object, or an attribute of that
        self._methods: set[str] = set()

    @property
    def _is_loose(self) -> bool:
        """Its instance is closed, and it is an ordinary object again."""
        return isinstance(self.held, Local) and not self.channel.placement.alive

    def read(self, name: str) -> Any:
        if self._is_loose:
            return getattr(self.held.value, name)
        if name not in self._methods:
            value = self.channel.send(f"reading {name}", part_access.read, self.held, name)
            if type(value) is not Method:
                return self.channel.received(value, direct=self.held is None)
            self._methods.add(name)
        return partial(self.call, name)

    def write(self, function: Callable[..., Any], name: str, *value: Any) -> None:
        self._methods.discard(name)
        self.apply(function, name, *value)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_loose:
            return getattr(self.held.value, name)(*args, **kwargs)
        channel = self.channel
        if not channel.placement.alive and name == "close" and self.held:
            return None  # a generator that the test left unfinished
        if not channel.placement.is_local and name in ("__exit__", "__aexit__", "throw"):
            args = (*args[:2], None) if len(args) == 3 else args  # a traceback cannot be pickled
        direct = self.held is None or (self._direct and name == "__call__")
        arguments = (part_access.map_items(each, channel.outgoing) for each in (args, kwargs))
        sent = channel.send(
            f"running {name}", part_access.call, self.held, name, *arguments, direct
        )
        return channel.received(sent)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._is_loose:
            return function(self.held.value, *args)
        args = part_access.map_items(args, self.channel.outgoing)
        return self.channel.send("being read", part_access.apply, self.held, function, args)

    def awaited(self, is_a_request: bool = False) -> Any:
        channel = self.channel
        if not channel.placement.is_local:
            return self._awaited_apart(is_a_request)
        awaitable = self.apply(_same)
        inner = awaitable if hasattr(awaitable, "send") else awaitable.__await__()
        return self._awaited_here(steps.steps_of(inner, self._step), is_a_request)

    async def _awaited_here(self, inner: steps.Steps, is_a_request: bool) -> Any:
        result = await inner
        if not self.channel.placement.alive:
            return result
        return self.channel.received(
            self.channel.send("working", part_access.finish, result, is_a_request)
        )

    async def _awaited_apart(self, is_a_request: bool) -> Any:
        sent = self.channel.send("working", part_access.await_apart, self.held, is_a_request)
        return await asyncio.wrap_future(self.channel.received(sent))

    def _step(self, function: Callable[..., Any], *args: Any) -> Any:
        if not self.channel.placement.alive:
            return function(*args)
        return self.channel.send("working", part_access.step, function, *args)


class Proxy:
    """Passes `isinstance` as its object does, and does all that its object does."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        kind = part_of(self).type
        return kind if kind and not _must_only_call_it(sys._getframe(1)) else type(self)

    def __prepare_scriptable__(self) -> Any:
        model = real(self)
        return model.__prepare_scriptable__() if hasattr(model, "__prepare_scriptable__") else model

    def __getattr__(self, name: str) -> Any:
        part = part_of(self)
        is_gone = not part.channel.placement.alive and not isinstance(part.held, Local)
        if is_gone and name.startswith("_"):  # as tools look for, in any object
            raise AttributeError(name)
        return part.read(name)

    def __setattr__(self, name: str, value: object) -> None:
        part_of(self).write(setattr, name, value)

    def __delattr__(self, name: str) -> None:
        part_of(self).write(delattr, name)

    def __dir__(self) -> Any:
        return part_of(self).apply(dir)

    def __repr__(self) -> str:
        try:
            return str(part_of(self).apply(repr))
        except InstanceError:
            return f"<part of the closed instance {part_of(self).channel.name!r}>"

    def __str__(self) -> str:
        return str(part_of(self).apply(str))

    def __eq__(self, other: object) -> Any:
        return self is other or part_of(self).apply(operator.eq, other)

    def __hash__(self) -> int:
        return int(part_of(self).apply(hash))

    def __copy__(self) -> Any:
        return part_of(self).apply(copy.copy)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(real(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((real(self),), 0)


@wrapping("torch", "compile")
def compile_in_instance(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """A compiled part is a part too."""
    part = part_of(args[0]) if args and issubclass(type(args[0]), Proxy) else None
    if part is None or not (part.channel.placement.is_local and part.channel.placement.alive):
        return original(*args, **options)
    compiled = part.channel.send(
        "compiling", part_access.derive, part.held, partial(original, **options)
    )
    return part.channel.received(compiled)


def _must_only_call_it(asker: FrameType) -> bool:
    """Dynamo would look inside a module, and a user's module would take its weights for its own."""

    def module_of(frame: FrameType | None) -> str:
        return str(frame.f_globals.get("__name__")) if frame else ""

    if module_of(asker) == "torch.nn.modules.module" and asker.f_code.co_name == "__setattr__":
        return not module_of(asker.f_back).startswith("torch.")
    return module_of(asker).startswith("torch._dynamo")


def part_of(proxy: object) -> Part:
    part: Part = object.__getattribute__(proxy, _OWN)
    return part


def real(value: Any) -> Any:
    """The object that a proxy stands for; a copy of it, if it lives in another process."""
    return part_of(value).apply(_same) if issubclass(type(value), Proxy) else value


def make(base: type, part: Part, special: frozenset[str]) -> Any:
    proxy: Any = object.__new__(_with_special_methods(base, special))
    object.__setattr__(proxy, _OWN, part)
    return proxy


@functools.cache
def _with_special_methods(base: type, names: frozenset[str]) -> type:
    """Python looks these up on the class, and a proxy must have just those that its object has."""

    def forwarded(name: str) -> Callable[..., Any]:
        if name == "__await__":
            return lambda self: part_of(self).awaited().__await__()
        return lambda self, /, *args, **kwargs: part_of(self).call(name, *args, **kwargs)

    methods = {name: forwarded(name) for name in names if name not in dir(base)}
    return type(base.__name__, (base,), {**methods, "__module__": base.__module__})


def _class_of(reference: PartReference) -> type | None:
    """The nearest that this process has imported."""
    for module, name in reference.classes[:-1]:
        with contextlib.suppress(KeyError, AttributeError):
            found: Any = functools.reduce(getattr, name.split("."), sys.modules[module])
            if isinstance(found, type):
                return found
    return None


def _same(value: object) -> object:
    return value
