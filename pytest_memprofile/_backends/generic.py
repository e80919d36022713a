"""The generic device: CPU tensors, counted against a size."""

import contextlib

from pytest_memprofile._backends.interface import Backend
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._devices.host import host_memory_bytes
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.protocol import Meter


class Generic(Backend):
    has_caching_allocator = False
    computes_on_cpu = True

    def require_usable(self) -> None:
        """Refuse a device that could take the host down by filling up."""
        wanted, host = self.spec.total_bytes * self.spec.count, host_memory_bytes()
        if not self.spec.dry_run and wanted > host:
            raise MemprofileError(
                f"this host has {format_size(host)} of memory and cannot back "
                f"{format_size(wanted)} of virtual devices; ask for less, "
                "or add --memprofile-dry-run"
            )

    def open_meter(self) -> Meter:
        from pytest_memprofile._meters.cpu import CpuMeter

        return CpuMeter(self.spec)

    def environment(self) -> dict[str, str]:
        # torch would import torch_npu, which fails without CANN.
        return {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}

    def execution_mode(self) -> contextlib.AbstractContextManager[object]:
        if not self.spec.dry_run:
            return contextlib.nullcontext()
        from pytest_memprofile._simulation.generic.dry_run import shapes_only

        return shapes_only()
