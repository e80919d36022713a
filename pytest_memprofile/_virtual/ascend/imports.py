"""Acts on other packages' modules as they are imported, so that nothing is imported early."""

import copy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[Any], None]


def after_import(name: str, action: Action) -> None:
    """Call `action(module)` once the module has been imported, which may be now."""
    module = sys.modules.get(name)
    if module is None:
        _watcher().actions[name] = action
    elif getattr(module.__spec__, "_initializing", False):
        _when_initialised(module.__spec__, action)
    else:
        action(module)


def refuse_import(name: str, error: Exception) -> None:
    _watcher().refusals[name] = error


def provide(name: str, module: ModuleType | None = None, /, **attributes: object) -> ModuleType:
    """Make a package importable, along with any parent that is missing."""
    module = module or ModuleType(name)
    module.__spec__ = ModuleSpec(name, loader=None, is_package=True)
    vars(module).update(attributes, __path__=[])
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules.get(parent) or provide(parent), child, module)
    return module


class _Watcher:
    def __init__(self) -> None:
        self.actions: dict[str, Action] = {}
        self.refusals: dict[str, Exception] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self.refusals:
            # A copy: the traceback of one that we kept would keep its frames' tensors alive.
            raise copy.copy(self.refusals[name])
        if name not in self.actions:
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, path, target)):
                _when_initialised(spec, self.actions[name])
                return spec
        return None


def _when_initialised(spec: Any, action: Action) -> None:
    """importlib's last act is to clear a flag on the spec, even for an import already under way."""
    plain = type(spec)

    def __setattr__(self: Any, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
        if name == "_initializing" and not value:
            self.__class__ = plain
            if self.name in sys.modules:  # else the import failed
                action(sys.modules[self.name])

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": __setattr__})


def _watcher() -> _Watcher:
    for finder in sys.meta_path:
        if isinstance(finder, _Watcher):
            return finder
    sys.meta_path.insert(0, watcher := _Watcher())
    return watcher
