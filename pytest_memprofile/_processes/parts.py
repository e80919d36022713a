"""Which of the values that an instance gives out can go on to do its work. The rest is data."""

import collections
import dataclasses
import enum
import inspect
import os
import sys
import types
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, Literal

Kind = Literal["generator", "coroutine", "async_generator", "future", "object"]

_ACTIVE = ("__call__", "__next__", "__enter__", "__aenter__", "__aiter__", "__await__")
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_VIEWS: tuple[type, ...] = (type({}.values()), type({}.items()))
_DATA = (str, bytes, int, float, enum.Enum, type, types.ModuleType, BaseException, os.PathLike)
_DATA_PACKAGES = {"numpy", "pandas", "PIL", "unittest", "asyncio", "_asyncio", "_io", "_thread"}
_PASSIVE_BUT_FOLLOWED = {"queue", "_queue"}  # through which a thread is given its requests
_MOST_ITEMS = 4096  # a longer container is data


def kind_of(value: object, owner: object, *, is_attribute: bool) -> Kind | None:
    kind = type(value)
    if kind is types.GeneratorType:
        return "generator"
    if kind is types.AsyncGeneratorType:
        return "async_generator"
    if issubclass(kind, Coroutine):
        return "coroutine"
    if issubclass(kind, Future):
        return "future"
    if kind is types.SimpleNamespace or (is_attribute and is_container(value)):
        return "object" if holds_parts(value, owner, is_attribute=is_attribute) else None
    behaviour = _behaviour_of(kind)
    if behaviour == "data":
        return None
    if behaviour == "active" or _is_tied(value, owner):
        return "object"
    if behaviour == "fields":
        return "object" if is_attribute and holds_parts(value, owner, is_attribute=True) else None
    is_a_result = dataclasses.is_dataclass(value) or _is_installed(kind)
    return "object" if is_attribute or not is_a_result else None


def is_container(value: object) -> bool:
    kind = type(value)
    in_stdlib = _package_of(kind) in sys.stdlib_module_names
    return in_stdlib and issubclass(kind, (*_CONTAINERS, *_VIEWS))


def holds_parts(value: Any, owner: object, *, is_attribute: bool, depth: int = 2) -> bool:
    items = value if is_container(value) else _attributes(value)
    if len(items) > _MOST_ITEMS:
        return False
    for item in list(items.values() if isinstance(items, dict) else items):
        has_fields = type(item) is types.SimpleNamespace or _behaviour_of(type(item)) == "fields"
        if has_fields or is_container(item):  # which kind_of might follow in a circle
            if depth and holds_parts(item, owner, is_attribute=is_attribute, depth=depth - 1):
                return True
        elif kind_of(item, owner, is_attribute=is_attribute):
            return True
    return False


def is_of_the_model(value: object, owner: object) -> bool:
    """Whether a copy of it would be a copy of the instance's model."""
    return _is_module(type(value)) or any(
        held is owner or _is_module(type(held)) for held in _attributes(value).values()
    )


def _is_tied(value: object, owner: object) -> bool:
    has_methods = _behaviour_of(type(value)) == "methods"
    is_held = any(value is held for held in _attributes(owner).values())
    return has_methods and (value is owner or is_held or is_of_the_model(value, owner))


def _read_class(kind: type) -> Literal["data", "fields", "methods", "active"]:
    package = _package_of(kind)
    if _is_module(kind) or package in _PASSIVE_BUT_FOLLOWED:
        return "active"
    is_tensor = any(
        _package_of(base) == "torch" and "Tensor" in base.__name__ for base in kind.__mro__
    )
    if issubclass(kind, (*_DATA, *_CONTAINERS)) or is_tensor or package in _DATA_PACKAGES:
        return "data"
    members = {name: value for base in kind.__mro__[:-1] for name, value in vars(base).items()}
    if not members.keys().isdisjoint(_ACTIVE):
        return "active"
    if package in sys.stdlib_module_names or package == "torch":
        return "data"
    public = (value for name, value in members.items() if name[:1] != "_" or name == "__iter__")
    return "methods" if any(map(inspect.isroutine, public)) else "fields"


_behaviour_of: Callable[[type], str] = lru_cache(maxsize=1024)(_read_class)


def _attributes(value: object) -> dict[str, object]:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _is_module(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.nn.Module)


def _is_installed(kind: type) -> bool:
    return "-packages" in (getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def special_methods(kind: type, among: Iterable[str]) -> frozenset[str]:
    return frozenset(
        name
        for name in among
        if next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    )
