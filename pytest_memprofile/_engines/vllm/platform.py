"""What vLLM needs on one back end, beyond what torch does."""

import abc
import contextlib
import importlib.util
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Any, ClassVar

from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError


@dataclass(frozen=True)
class Platform(abc.ABC):
    """Making one imports neither torch nor vLLM."""

    spec: DeviceSpec

    vendor_plugins: ClassVar[tuple[str, ...]] = ()  # that vLLM must load
    runs_weight_loaders: ClassVar[bool] = True  # in a dry run
    runs_each_stage: ClassVar[bool] = True  # of a pipeline, and experts across replicas
    tunes_kernels: ClassVar[bool] = False  # which takes memory, when it compiles a model
    logs_outside_torch: ClassVar[bool] = False  # its worker's figure has nothing else in it
    how_to_install: ClassVar[str] = "`pip install 'pytest-memprofile[vllm,cuda]'`"

    def require_vllm(self) -> None:
        if importlib.util.find_spec("vllm") is None:
            raise MemprofileError(f"vLLM is not installed; run {self.how_to_install}")

    def plugins_needed(self) -> list[str]:
        """The names that VLLM_PLUGINS must have, if it is set."""
        virtual = ["memprofile_virtual"] if self.spec.is_virtual else []
        return ["memprofile", *virtual, *self.vendor_plugins]

    # The rest is for virtual devices.

    @abc.abstractmethod
    def enter_process(self) -> None:
        """Call as a process joins a run. vLLM's own hooks come too late for some patches."""

    @abc.abstractmethod
    def misfit(self) -> str | None:
        """Why the vLLM that is installed cannot run here, and the remedy."""

    def own_platform(self) -> str | None:
        """The class that this plugin offers vLLM. None leaves the choice to vLLM."""
        return None

    def name_worker(self, worker: Any) -> str:
        runner = "V2" if getattr(worker, "use_v2_model_runner", True) else "V1"
        return f"vLLM {metadata.version('vllm')}'s GPU worker, {runner} model runner"

    def assume_compiled(self) -> None:  # noqa: B027  to most it makes no difference
        """Have engines start as they would with a warm compile cache."""

    def held_for_graphs(self) -> int:
        """By the driver, which may keep what a destroyed graph took."""
        return 0

    def graphs_at_highest_cost(self, runner: Any) -> contextlib.AbstractContextManager[None]:
        """Put this around warm-up, which then has to fit beside the dearest graphs in any log."""
        return contextlib.nullcontext()

    def source_of_outside_torch(self) -> str:
        return "logs of such devices"

    def source_of_graphs(self, in_driver: int) -> str | None:
        """None if the figure is all measured."""
        return None

    @abc.abstractmethod
    def caveats(self, *, graphs: bool, dtype: str) -> Iterator[str]:
        """What an engine on a real card has, and one here has not."""


def loads_ascend() -> bool:
    allowed = os.environ.get("VLLM_PLUGINS")
    installed = bool(metadata.entry_points(group="vllm.platform_plugins", name="ascend"))
    return installed and (allowed is None or "ascend" in allowed.split(","))


NEEDS_ASCEND_PRESET = (
    "vllm-ascend is installed, and it needs a virtual device that takes after an NPU; "
    "name an Ascend preset, as in --memprofile-device virtual:910b3:4GiB"
)
