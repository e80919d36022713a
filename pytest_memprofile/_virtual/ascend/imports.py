"""Acts on other packages' modules as they are imported, so that nothing is imported early."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[Any], None]


def after_import(name: str, action: Action) -> None:
    """Call `action(module)` once the module has been imported, which may be now."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _watcher().actions[name] = action


def refuse_import(name: str, error: Exception) -> None:
    _watcher().refusals[name] = error


def provide(name: str, module: ModuleType | None = None, **attributes: object) -> ModuleType:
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
            raise self.refusals[name].with_traceback(None)
        if name not in self.actions:
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, path, target)):
                spec.loader = _ActingLoader(spec.loader, self.actions[name])  # type: ignore[assignment]
                return spec
        return None


class _ActingLoader:
    def __init__(self, loader: Any, action: Action) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)


def _watcher() -> _Watcher:
    for finder in sys.meta_path:
        if isinstance(finder, _Watcher):
            return finder
    sys.meta_path.insert(0, watcher := _Watcher())
    return watcher
