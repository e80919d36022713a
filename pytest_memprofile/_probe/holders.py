"""Finds what keeps an object alive, by walking references outward from named roots.

Outward, because vLLM freezes its heap and `gc.get_referrers` does not see frozen objects.
"""

import contextlib
import gc
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import pairwise

from pytest_memprofile._meters.sites import is_plumbing

Roots = Mapping[str, object]

_NEARBY_OBJECTS = 200_000
_DOORS_TO_EVERYTHING = (types.ModuleType, type, types.FunctionType, types.FrameType)
_LEAVES = {int, float, bool, type(None), types.CodeType}
_MODULE_INTERNALS = ("_modules", "_parameters", "_buffers")
_OUR_PACKAGE = __name__.partition(".")[0]


class Walk:
    """Visits objects nearest first, and can say how it reached any of them."""

    def __init__(self, roots: Roots, *, everywhere: bool) -> None:
        self._everywhere = everywhere
        self._roots = {id(root): name for name, root in reversed(list(roots.items()))}
        self._parents: dict[int, object] = dict.fromkeys(self._roots)
        self._queue = deque(roots.values())

    def __iter__(self) -> Iterator[object]:
        parents, queue = self._parents, self._queue
        closed = (types.FrameType, types.ModuleType) if self._everywhere else _DOORS_TO_EVERYTHING
        while queue and (self._everywhere or len(parents) < _NEARBY_OBJECTS):
            current = queue.popleft()
            yield current
            for child in gc.get_referents(current):
                kind = type(child)
                if id(child) in parents or kind in _LEAVES or issubclass(kind, closed):
                    continue
                if not str(kind.__module__).startswith(_OUR_PACKAGE):
                    parents[id(child)] = current
                    queue.append(child)

    def path_to(self, target: object) -> str:
        chain = [target]
        while id(chain[-1]) not in self._roots:
            chain.append(self._parents[id(chain[-1])])
        chain.reverse()
        path, names_attributes = self._roots[id(chain[0])], False
        for parent, child in pairwise(chain):
            step, names_attributes = _step(parent, child, names_attributes)
            path += step
        return path.lstrip(".")


def _step(parent: object, child: object, names_attributes: bool) -> tuple[str, bool]:
    """How `child` is spelled from `parent`, and whether the child's keys read as attributes."""
    kind = type(parent)
    if not issubclass(kind, (dict, list, tuple, deque, set, frozenset)):
        attributes = _attributes(parent)
        if child is attributes or (issubclass(kind, type) and type(child) is dict):
            return "", True
        parent, kind, names_attributes = attributes or {}, dict, True
    if issubclass(kind, dict) and isinstance(parent, dict):
        key = next((key for key, value in dict.items(parent) if value is child), None)
        if names_attributes and isinstance(key, str):
            return ("", True) if key in _MODULE_INTERNALS else (f".{key}", False)
        if key is None and names_attributes:
            return "", False
    return "[...]", False


def _attributes(value: object) -> dict[str, object] | None:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return attributes if isinstance(attributes, dict) else None


def running_locals() -> dict[str, object]:
    """The local variables of the model code that is running in this thread, innermost first."""
    roots: dict[str, object] = {}
    frame = sys._getframe().f_back
    while frame and "_pytest" not in frame.f_code.co_filename:
        code = frame.f_code
        if code.co_flags & inspect.CO_OPTIMIZED and not is_plumbing(code.co_filename):
            variables = frame.f_locals
            for name, value in variables.items():
                roots.setdefault(f"{code.co_name}()'s local {name}", value)
            if isinstance(variables, dict):  # before 3.13, a copy that would keep them all alive
                variables.clear()
        frame = frame.f_back
    return roots


def loaded_modules() -> dict[str, object]:
    return {
        name: module
        for name, module in list(sys.modules.items())
        if name != "sys" and not name.startswith(_OUR_PACKAGE)
    }


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A walk makes many objects, and a collection set off by them could hide what it looks for."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
