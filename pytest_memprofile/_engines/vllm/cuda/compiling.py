"""torch.compile for a start-up that leaves nothing to a later one, and calls no kernel."""

import os
import uuid
from typing import Any

from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._engines.vllm import releases
from pytest_memprofile._patching import Function, replacing, wrapping

_is_tuning = True
_start = ""


def environment(spec: DeviceSpec) -> dict[str, str]:
    """vLLM moves Inductor's cache under its own root, even when its own cache is turned off."""
    return {
        "VLLM_DISABLE_COMPILE_CACHE": "1",
        "VLLM_CACHE_ROOT": f"{spec.ledger}-vllm",
        "VLLM_USE_AOT_COMPILE": os.environ.get("VLLM_USE_AOT_COMPILE", "1"),  # as with a cache
    }


def leave_out_tuning() -> None:
    global _is_tuning
    _is_tuning = False


def prepare(config: Any) -> None:
    """Call as a worker is made. Each start is a first one, whatever ran before it.

    Inductor tunes its kernels on made-up inputs, one as large as the embedding table. Before 0.36
    vLLM takes that for activation, unless an earlier start has left it the compiled model.
    """
    global _start
    _start = uuid.uuid4().hex
    if not (_is_tuning and releases.charges_compiling()):
        config.compilation_config.inductor_compile_config["benchmark_combo_kernel"] = False
        _no_tuning.apply()


@wrapping("vllm.envs", "compile_factors")
def _key_on_start(factors: Function) -> dict[str, Any]:
    return {**factors(), "memprofile_start": _start}


def _nothing(*_: object, **__: object) -> None:
    pass


_no_tuning = replacing(
    "torch._inductor.codegen.wrapper",
    "PythonWrapperCodegen.generate_and_run_autotune_block",
    _nothing,
)
# vLLM drops them all, and Dynamo's time for them grows with the square of the layers.
_no_guards = replacing("torch._guards", "GuardsSet.add", _nothing)
# It reads the source of each traced call, to tell later whether a saved graph is stale.
_no_sources = replacing("torch._dynamo.package", "SourceInfo.add_code", _nothing)


@wrapping("vllm.compilation.wrapper", "TorchCompileWithNoGuardsWrapper.aot_compile")
def _trace_for_one_use(trace: Function, *args: Any, **kwargs: Any) -> Any:
    with _no_guards.applied(), _no_sources.applied():
        return trace(*args, **kwargs)


PATCHES = (
    _key_on_start,
    _trace_for_one_use,
    # These compile kernels or watch for that, and keep nothing.
    replacing("vllm.v1.worker.gpu_worker", "kernel_warmup", _nothing),
    replacing("vllm.utils.jit_monitor", "activate", _nothing, ">=0.27"),
)
