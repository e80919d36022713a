"""vLLM's GPU worker on the generic device, which computes on the CPU."""

import os
from collections.abc import Iterator

from pytest_memprofile._engines.vllm.platform import NEEDS_ASCEND_PRESET, Platform, loads_ascend


class OnGeneric(Platform):
    runs_weight_loaders = runs_each_stage = False

    def enter_process(self) -> None:
        """All comes with the platform's class."""

    def misfit(self) -> str | None:
        return NEEDS_ASCEND_PRESET if loads_ascend() else None

    def own_platform(self) -> str:
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")
        return "pytest_memprofile._engines.vllm.generic.platform.VirtualPlatform"

    def caveats(self, *, graphs: bool, dtype: str) -> Iterator[str]:
        yield (
            "A size alone is the generic device, which leaves out compiling, graphs and warm-up. "
            "For those, name a preset and add --device-memory."
        )
