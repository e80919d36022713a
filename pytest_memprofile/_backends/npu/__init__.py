"""Ascend NPUs, through torch_npu."""

import importlib.util
import sys

from pytest_memprofile._backends.interface import Accelerator, VisibleDevice
from pytest_memprofile._backends.npu import npu_smi
from pytest_memprofile._data.profile import Workspaces
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.protocol import Meter
from pytest_memprofile._simulation import ascend as stand_in
from pytest_memprofile._simulation.ascend.chips import chip_of
from pytest_memprofile._simulation.ascend.library import driver
from pytest_memprofile._simulation.refusals import missing_for_lack_of_cann


class Npu(Accelerator):
    product, variable = "Ascend NPU", npu_smi.VISIBLE_VARIABLE
    nodes, tool = "davinci[0-9]*", "npu-smi"
    torch_package, torch_module = "torch_npu", "torch_npu.npu"
    left_out = "the workspaces that its catalogue lacks"

    def open_meter(self) -> Meter:
        from pytest_memprofile._backends.npu.allocator import NpuAllocator
        from pytest_memprofile._meters.accelerator.meter import AcceleratorMeter

        return AcceleratorMeter(NpuAllocator(self.spec))

    def environment(self) -> dict[str, str]:
        return stand_in.environment(self.spec) if self.spec.is_virtual else {}

    def workspaces(self) -> Workspaces | None:
        if not (self.spec.is_virtual and self.is_initialised()):
            return None
        so_far = driver().memprofile_answered().contents
        return Workspaces(so_far.operators, so_far.catalogued, so_far.largest_bytes)

    def not_simulated(self, error: str) -> str | None:
        return missing_for_lack_of_cann(error) if self.spec.is_virtual else None

    def has_read_variable(self) -> bool:
        """CANN reads the visible devices once, at its first call. `is_available()` makes one."""
        return self.torch_module in sys.modules

    def selecting(self, selectors: list[str]) -> dict[str, str]:
        return super().selecting(sorted(selectors, key=int))  # the runtime takes no other order

    def makes(self, label: str) -> bool:
        return "ascend" in label.lower()

    def _find_tool(self) -> str | None:
        return npu_smi.find_npu_smi()

    def _listed_devices(self) -> list[VisibleDevice]:
        chips = npu_smi.read_npu_smi().chips
        return [
            VisibleDevice(str(at), f"npu {chips[at].card} chip {chips[at].number}")
            for at in npu_smi.visible_numbers(len(chips))
        ]

    def _require_torch(self) -> None:
        if "torch_npu" not in sys.modules and importlib.util.find_spec("torch_npu") is None:
            raise MemprofileError(
                "torch_npu is not installed; run `pip install torch-npu`, "
                "or `memprofile setup --venv DIR` for an environment with vllm-ascend"
            )

    def _load_stand_in(self) -> None:
        stand_in.install(chip_of(self.spec))
