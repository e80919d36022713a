"""Adapts an engine's settings and its workers' dummy passes to the virtual NPU."""

import sys
from typing import Any

from pytest_memprofile._devices.spec import active_spec
from pytest_memprofile._engines.vllm.weightless import load_no_weights
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._patching import wrapping
from pytest_memprofile._simulation.ascend.library import Function


def install() -> None:
    for patch in (_configure, _dummy_passes):
        patch.apply_on_import()


@wrapping("vllm_ascend.platform", "NPUPlatform.check_and_update_config")
def _configure(update: Function, platform: type, vllm_config: Any) -> None:
    update(platform, vllm_config)
    if active_spec().dry_run and vllm_config.model_config is not None:
        load_no_weights(vllm_config)


@wrapping("vllm.v1.worker.worker_base", "WorkerWrapperBase.init_worker")
def _dummy_passes(init_worker: Function, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Interpreting their kernels would take minutes, and nobody reads the results."""
    if "torch_npu._C" not in sys.modules or not hasattr(sys.modules["torch_npu"], "__file__"):
        raise MemprofileError(
            "this process has a mock in place of torch_npu, such as a conftest's; "
            "move the test out from under that conftest"
        )
    from pytest_memprofile._simulation.ascend.triton_interpreter import results_unread

    init_worker(wrapper, *args, **kwargs)
    for name in ("determine_available_memory", "compile_or_warm_up_model"):
        setattr(wrapper.worker, name, results_unread()(getattr(wrapper.worker, name)))
