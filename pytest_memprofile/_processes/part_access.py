"""The instance's side of following its parts: it keeps them, and works on them when asked.

Every public function here that takes a `InstanceWithParts` is sent to where the instance lives.
"""

import asyncio
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pytest_memprofile._processes import parts
from pytest_memprofile._processes.engine import InstanceWithParts
from pytest_memprofile._processes.steps import steps_of

__tracebackhide__ = True  # a failing test shows its own frames and the engine's

_REQUESTS = ("__call__", "__enter__", "__aenter__")
_FURTHER_WORK = (
    *("__exit__", "__aexit__", "__iter__", "__next__", "__aiter__", "__anext__"),
    *("__getitem__", "__setitem__", "__delitem__"),
)
_QUESTIONS = ("__len__", "__contains__", "__bool__", "__reversed__")
SPECIAL_METHODS = (*_REQUESTS, *_FURTHER_WORK, *_QUESTIONS, "__await__")

_referenced: dict[int, "Local"] = {}  # in a separate instance's process
_keys = itertools.count()


@dataclass(eq=False)
class Local:
    """A part, in the instance's process. Sent to another, it arrives as a `Remote`."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        _referenced[key := next(_keys)] = self
        return Remote, (key,)


@dataclass(eq=False)
class Remote:
    key: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _local, (self.key,)


def _local(key: int) -> Local:
    return _referenced[key]


@dataclass(frozen=True)
class PartReference:
    """Goes out in place of a part."""

    kind: parts.Kind
    held: Any  # a Local or a Remote; None for the instance's own object
    identity: int
    classes: tuple[tuple[str, str], ...]  # its class and their bases, by module and name
    special: frozenset[str]
    is_copyable: bool = False  # a copy can take its place when the instance's process ends
    is_shadowed: bool = False  # it has attributes that a handle keeps for itself
    is_a_request: bool = False  # a coroutine that is counted when it ends


@dataclass(frozen=True)
class Mixed:
    """A list, tuple or dict with parts among its items."""

    items: Any


@dataclass(frozen=True)
class Method:
    """An attribute that is to be called by its name."""


def describe(instance: InstanceWithParts, reserved: Iterable[str] = ()) -> PartReference:
    target = instance.target
    shadowed = any(inspect.getattr_static(target, name, None) is not None for name in reserved)
    return _reference("object", target, None, is_shadowed=shadowed)


def read(instance: InstanceWithParts, held: Local | None, name: str) -> Any:
    subject = held.value if held else instance.target
    declared = inspect.getattr_static(type(subject), name, None)
    if isinstance(declared, (property, functools.cached_property)):
        value = instance.work(getattr, (subject, name), {}, arriving=0, direct=False)
    else:
        value = getattr(subject, name)
    if name.startswith("_") and not _is_separate and not inspect.ismethod(value):
        return value  # as torch reads a module's tables
    if inspect.isroutine(value) or isinstance(value, type):
        return Method()
    reference = refer_to(instance, value, is_attribute=True)
    return Method() if reference is value and callable(value) else reference


def call(
    instance: InstanceWithParts, held: Local | None, name: str, args: Any, kwargs: Any, direct: bool
) -> Any:
    subject = held.value if held else instance.target
    function, args, kwargs = getattr(subject, name), _returned(args), _returned(kwargs)
    if name in _QUESTIONS or (held and parts.is_container(subject)):
        return refer_to(instance, function(*args, **kwargs), is_attribute=True)
    is_step = name in _FURTHER_WORK or inspect.isgenerator(subject) or inspect.isasyncgen(subject)
    # Coroutines are often all made before any has run, so they are counted as they end.
    later = not is_step and inspect.iscoroutinefunction(function)
    arriving = 0 if is_step or later or _is_housekeeping(function) else 1
    result = instance.work(function, args, kwargs, arriving=arriving, direct=direct)
    if later:
        return _reference("coroutine", result, Local(result), is_a_request=True)
    reference = refer_to(instance, result, is_attribute=name == "__getitem__")
    if (
        isinstance(reference, PartReference) and reference.held is None
    ):  # what is done with it was once unmeasured
        instance.work(int, (), {}, arriving=0, direct=False)
    return reference


def run(instance: InstanceWithParts, function: Callable[..., Any], args: Any) -> Any:
    """The function chooses what to give out, so only what has yet to run is followed."""
    result = instance.run(function, _returned(args))
    is_deferred = (
        inspect.isgenerator(result) or inspect.iscoroutine(result) or inspect.isasyncgen(result)
    )
    return refer_to(instance, result) if is_deferred and not _is_separate else result


def apply(
    instance: InstanceWithParts, held: Local | None, function: Callable[..., Any], args: Any
) -> Any:
    """For what is no work of the instance's, such as `repr` or `setattr`."""
    return function(held.value if held else instance.target, *_returned(args))


def derive(instance: InstanceWithParts, held: Local | None, function: Callable[[Any], Any]) -> Any:
    """Apply the function to a part, and return a reference to the result."""
    return refer_to(instance, function(held.value if held else instance.target))


def step(instance: InstanceWithParts, function: Callable[..., Any], *args: Any) -> Any:
    return instance.work(function, args, {}, arriving=0, direct=False)


def finish(instance: InstanceWithParts, result: object, is_a_request: bool) -> Any:
    if is_a_request:
        instance.work(int, (), {}, arriving=1, direct=False)
    return refer_to(instance, result)


def await_apart(instance: InstanceWithParts, held: Local | None, is_a_request: bool) -> Any:
    """Await it in this process's own event loop, and give a future for its result."""

    async def drive() -> Any:
        awaited = held.value if held else instance.target
        steps = awaited if hasattr(awaited, "send") else awaited.__await__()
        result = await steps_of(steps, functools.partial(step, instance))
        if is_a_request:
            instance.work(int, (), {}, arriving=1, direct=False)
        return result

    return refer_to(instance, asyncio.run_coroutine_threadsafe(drive(), _event_loop()))


def outcome(instance: InstanceWithParts, future: Local) -> Any:
    return refer_to(instance, future.value.result())


def are_done(_: InstanceWithParts, futures: Iterable[Local]) -> list[bool]:
    return [future.value.done() for future in futures]


def release_parts(_: object, keys: Iterable[int] | None) -> None:
    for key in list(_referenced) if keys is None else keys:
        _referenced.pop(key, None)


def refer_to(
    instance: InstanceWithParts, value: Any, *, is_attribute: bool = False, depth: int = 2
) -> Any:
    owner = instance.target
    kind = parts.kind_of(value, owner, is_attribute=is_attribute)
    if _is_separate and isinstance(value, (threading.Thread, threading.Event)):
        kind = "object"  # to be waited for where it is
    if kind == "future" and not _is_separate:
        return value  # its thread is charged already
    if kind == "object" and value is owner:
        return _reference(kind, value, None)
    if kind:
        copyable = kind == "object" and not parts.is_of_the_model(value, owner)
        return _reference(kind, value, Local(value), is_copyable=copyable)
    if (
        depth
        and type(value) in (list, tuple, dict)
        and parts.holds_parts(value, owner, is_attribute=False)
    ):
        return Mixed(map_items(value, lambda item: refer_to(instance, item, depth=depth - 1)))
    return value


def map_items(container: Any, function: Callable[[Any], Any]) -> Any:
    """The container itself, if no item changes."""
    items = list(container.values() if type(container) is dict else container)
    mapped = [function(item) for item in items]
    if all(new is old for new, old in zip(mapped, items, strict=True)):
        return container
    return (
        dict(zip(container, mapped, strict=True))
        if type(container) is dict
        else type(container)(mapped)
    )


def _is_housekeeping(function: object) -> bool:
    """One of the methods that every torch module has, such as `eval` or `parameters`."""
    is_torchs = getattr(function, "__module__", None) == "torch.nn.modules.module"
    return is_torchs and "call" not in getattr(function, "__name__", "")


def _returned(arguments: Any) -> Any:
    """Parts that the test passes back in are themselves again."""
    return map_items(arguments, lambda item: item.value if type(item) is Local else item)


def _reference(kind: parts.Kind, value: object, held: Local | None, **flags: bool) -> PartReference:
    classes = tuple((base.__module__, base.__qualname__) for base in type(value).__mro__)
    special = parts.special_methods(type(value), SPECIAL_METHODS)
    return PartReference(kind, held, id(value), classes, special, **flags)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="memprofile-loop", daemon=True).start()
    return loop


_is_separate = False


def note_separate_process() -> None:
    global _is_separate
    _is_separate = True
