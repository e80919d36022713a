"""The one way to patch another library. A patch whose target has moved is an error."""

import contextlib
import functools
import importlib
import importlib.machinery
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import wrapt

from pytest_memprofile._errors import MemprofileError

Function = Callable[..., Any]
Replace = Callable[[Any], Any]  # from what is there now to what goes in its place

# Every patch that the imported modules declare, so that a test can look for each target.
DECLARED: list["Patch"] = []
EVER_APPLIED: set[tuple[str, str]] = set()  # as `Patch.in_inventory`
_applied: set["Patch"] = set()


def _declaring_module() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals["__name__"] == __name__:
        frame = frame.f_back
    return str(frame.f_globals["__name__"]).removeprefix(f"{__package__}.")


@dataclass(frozen=True)
class Patch:
    module: str
    name: str  # within the module: "function" or "Class.method"
    replace: Replace
    releases: str = ""  # of the module's distribution that have the target, as in ">=0.30"
    optional: bool = False  # for a checkout, which has no release: applied if the target is there
    declared_in: str = field(default_factory=_declaring_module, init=False)

    @property
    def in_inventory(self) -> tuple[str, str]:
        """Its module and its target, as patches.toml has them."""
        return self.declared_in, f"{self.module}:{self.name}"

    def __post_init__(self) -> None:
        DECLARED.append(self)

    def apply(self) -> None:
        """For the life of the process. Applying it again does nothing."""
        if self not in _applied and self._is_for_installed_release():
            self._swap()
            _applied.add(self)

    def apply_on_import(self) -> None:
        """As `apply`, but without importing the module early."""
        when_imported(self.module, lambda _: self.apply())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        undo = self._swap() if self._is_for_installed_release() else None
        try:
            yield
        finally:
            if undo:
                undo()

    def _is_for_installed_release(self) -> bool:
        if not self.releases:
            return True
        from importlib.metadata import version

        from packaging.specifiers import SpecifierSet
        from packaging.version import Version

        release = Version(version(self.module.partition(".")[0])).base_version
        return release in SpecifierSet(self.releases)

    def _swap(self) -> Callable[[], None]:
        *path, name = self.name.split(".")
        try:
            owner: Any = functools.reduce(getattr, path, importlib.import_module(self.module))
            original = getattr(owner, name)
        except (ModuleNotFoundError, AttributeError) as error:
            if self.optional:
                return lambda: None
            raise MemprofileError(
                f"this release of {self.module.partition('.')[0]} has no {self.module}.{self.name} "
                f"({error}); docs/support.md lists the releases that pytest-memprofile works with"
            ) from error
        EVER_APPLIED.add(self.in_inventory)
        stored = inspect.getattr_static(owner, name, original)
        if isinstance(stored, (classmethod, staticmethod)):
            setattr(owner, name, type(stored)(self.replace(stored.__func__)))
        else:
            setattr(owner, name, self.replace(original))
        return lambda: setattr(owner, name, stored)


def replacing(
    module: str, name: str, value: object, releases: str = "", *, optional: bool = False
) -> Patch:
    return Patch(module, name, lambda _: value, releases, optional)


def wrapping(
    module: str, name: str, releases: str = "", *, optional: bool = False
) -> Callable[[Callable[..., Any]], Patch]:
    """Makes a patch of a function that takes the original, and then the original's arguments."""

    def declare(wrapper: Callable[..., Any]) -> Patch:
        def replace(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def wrapped(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            return wrapped

        return Patch(module, name, replace, releases, optional)

    return declare


def when_imported(module: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action(module)` once the module has been imported, which may be now."""
    wrapt.register_post_import_hook(action, module)


def provide_module(name: str, **attributes: object) -> ModuleType:
    """Make a module importable in place of any that is installed."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes, __path__=[])
    module.__spec__ = importlib.machinery.ModuleSpec(name, loader=None, is_package=True)
    parent, _, child = name.rpartition(".")
    if parent in sys.modules:
        setattr(sys.modules[parent], child, module)
    return module


def before_import(module: str, action: Callable[[], None]) -> None:
    """Call `action` whenever the module is looked for. What it raises, the import raises."""
    _BeforeImport.actions[module] = action
    if _BeforeImport not in sys.meta_path:
        sys.meta_path.insert(0, _BeforeImport)


class _BeforeImport:
    actions: dict[str, Callable[[], None]] = {}  # noqa: RUF012  one table for the process

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        if action := cls.actions.get(name):
            action()
