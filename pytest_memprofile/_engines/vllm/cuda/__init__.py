"""vLLM's own CUDA platform, on the stand-in driver, where no kernel runs."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from pytest_memprofile._data.sizes import KiB, format_size
from pytest_memprofile._devices.presets import GENERIC_CUDA
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._engines.vllm import any_driver
from pytest_memprofile._engines.vllm.cuda import collectives, compiling, engines, tokens
from pytest_memprofile._engines.vllm.platform import NEEDS_ASCEND_PRESET, Platform, loads_ascend
from pytest_memprofile._patching import before_import
from pytest_memprofile._simulation import cuda
from pytest_memprofile._simulation.cuda import compilers
from pytest_memprofile._simulation.refusals import NVIDIA_LEFT_OUT

# The first compiles with nvcc as it runs, and the rest map their peers' memory.
_TURNED_OFF = (
    "VLLM_USE_FLASHINFER_SAMPLER",
    *("VLLM_ALLREDUCE_USE_SYMM_MEM", "VLLM_ALLREDUCE_USE_FLASHINFER", "VLLM_USE_NCCL_SYMM_MEM"),
)


class OnCuda(Platform):
    tunes_kernels = True

    def enter_process(self) -> None:
        before_import("vllm.envs", functools.partial(_install, self.spec))

    def misfit(self) -> str | None:
        if loads_ascend():
            return NEEDS_ASCEND_PRESET
        if "+cpu" in metadata.version("vllm"):
            return (
                "this vLLM is built for the CPU, and an NVIDIA preset runs its CUDA build; "
                "run `pip install --force-reinstall vllm`, or use a size, as in virtual:4GiB"
            )
        return None

    def assume_compiled(self) -> None:
        compiling.leave_out_tuning()

    def held_for_graphs(self) -> int:
        return cuda.held_for_graphs()

    @contextlib.contextmanager
    def graphs_at_highest_cost(self, runner: Any) -> Iterator[None]:
        capture, spread = runner.capture_model, (self.spec.preset or GENERIC_CUDA).graph_cost.spread
        with contextlib.ExitStack() as taken:

            def capture_and_take_more(*args: Any, **kwargs: Any) -> Any:
                result = capture(*args, **kwargs)
                taken.callback(cuda.take_outside_torch(round(cuda.held_for_graphs() * spread)))
                return result

            runner.capture_model = capture_and_take_more
            yield

    def source_of_graphs(self, in_driver: int) -> str | None:
        if not (self.spec.preset and in_driver):
            return None
        graph, kernel, spread = self.spec.preset.graph_cost
        return (
            f"torch's pool is measured. The driver's {format_size(in_driver)} is stated, at "
            f"{graph / KiB:g} KiB a graph and {kernel / KiB:.1f} KiB a kernel. That fits its logs "
            f"within {spread:.0%}, and warm-up has to fit beside the highest."
        )

    def caveats(self, *, graphs: bool, dtype: str) -> Iterator[str]:
        libraries = " and ".join(NVIDIA_LEFT_OUT)
        yield f"{libraries} were turned off, and vLLM's own kernels took their place."


def _install(spec: DeviceSpec) -> None:
    """As vLLM is imported. A process that only uses torch needs none of this."""
    engines.configure.apply_on_import()
    if not spec.dry_run:
        return
    os.environ.update(dict.fromkeys(_TURNED_OFF, "0"))
    os.environ["VLLM_PP_TRANSPORT"] = "nccl"  # the other maps its peer's memory
    os.environ.update(compilers.deep_gemm_environment(spec) | compiling.environment(spec))
    for library in NVIDIA_LEFT_OUT:
        sys.modules[library.lower()] = None  # type: ignore[assignment]  # as if not installed
    any_driver.install(spec)
    for part in (engines, compiling, collectives, tokens):
        for patch in part.PATCHES:
            patch.apply_on_import()
