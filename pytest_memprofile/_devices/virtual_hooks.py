"""The two calls that reach the virtual device by name, since nothing may import it."""

import contextlib
import pkgutil
from typing import cast

from pytest_memprofile._devices.spec import DeviceSpec

_PACKAGE = "pytest_memprofile._virtual"


def prepare_process(spec: DeviceSpec) -> None:
    """Let the device put its stand-ins in place before anything imports torch."""
    if spec.kind == "virtual":
        pkgutil.resolve_name(f"{_PACKAGE}:prepare")()


def execution_mode(spec: DeviceSpec) -> contextlib.AbstractContextManager[object]:
    """Shapes only in a dry run; otherwise nothing."""
    if not spec.dry_run:
        return contextlib.nullcontext()
    mode = pkgutil.resolve_name(f"{_PACKAGE}.dry_run:shapes_only")()
    return cast(contextlib.AbstractContextManager[object], mode)
