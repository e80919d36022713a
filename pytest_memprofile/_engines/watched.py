"""A module that the test has built itself, measured until it is closed."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_memprofile._data.messages import InstanceTag
from pytest_memprofile._devices.spec import DeviceSpec


@dataclass(frozen=True)
class WatchEngine:
    module: object
    imports = ()

    def start(self, spec: DeviceSpec, tag: InstanceTag) -> "_Watched":
        return _Watched(self.module, spec, tag)


class _Watched:
    def __init__(self, module: object, spec: DeviceSpec, tag: InstanceTag) -> None:
        from pytest_memprofile._probe.watch import watching

        self.target: Any = module
        self._watch = contextlib.ExitStack()
        self._watch.enter_context(watching(spec, tag, module))

    def call_method(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return getattr(self.target, name)(*args, **kwargs)

    def run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return function(self.target, *args)

    def close(self) -> None:
        self._watch.close()
