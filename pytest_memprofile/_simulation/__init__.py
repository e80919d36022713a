"""Virtual devices. Nothing here imports an engine, and importing this does not import torch."""

import contextlib

from pytest_memprofile._devices.spec import DeviceSpec


def execution_mode(spec: DeviceSpec) -> contextlib.AbstractContextManager[object]:
    """Shapes only in a dry run on the generic device. A stand-in driver needs no such scope."""
    if not (spec.dry_run and spec.is_generic):
        return contextlib.nullcontext()
    from pytest_memprofile._simulation.generic.dry_run import shapes_only

    return shapes_only()
