"""The dry run: large tensors take their true room on the device, and are never computed."""

import contextlib
from collections.abc import Iterator

from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from pytest_memprofile._devices.spec import is_dry_run
from pytest_memprofile._simulation.generic.dry_run.mode import ShapesOnly


def is_shapes_only() -> bool:
    """Whether this thread is inside `shapes_only`."""
    return any(isinstance(mode, ShapesOnly) for mode in _get_current_dispatch_mode_stack())


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """Run this thread's operators on shapes alone. Nests, and does nothing outside a dry run."""
    if not is_dry_run() or is_shapes_only():
        yield
        return
    with ShapesOnly():
        yield
