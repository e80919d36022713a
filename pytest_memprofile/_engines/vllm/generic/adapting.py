"""What an engine and its worker need on the generic device."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._engines.vllm import one_rank
from pytest_memprofile._engines.vllm.generic.host_memory import multimodal_processing_on_host
from pytest_memprofile._engines.vllm.generic.limits import refuse_unmodelled
from pytest_memprofile._engines.vllm.weightless import load_no_weights
from pytest_memprofile._simulation.generic.dry_run import shapes_only

_CALLS_THAT_COMPUTE = (
    "init_device",
    "load_model",
    "determine_available_memory",
    "initialize_from_config",
    "compile_or_warm_up_model",
    "execute_model",
    "execute_dummy_batch",
    "sample_tokens",
    "apply_model",
    "reload_weights",
    "sleep",
    "wake_up",
)


def configure(vllm_config: Any, spec: DeviceSpec) -> None:
    """Call at the end of a platform's `check_and_update_config`."""
    if vllm_config.model_config is None:
        return
    if vllm_config.model_config.is_multimodal_model:
        multimodal_processing_on_host.apply()
    if spec.dry_run:
        refuse_unmodelled(vllm_config)
        load_no_weights(vllm_config)
        one_rank.configure(vllm_config.parallel_config)


def adapt_worker(worker: Any, spec: DeviceSpec) -> None:
    """Call once on a new worker. A dry run is on during its calls only, never in between."""
    if spec.dry_run:
        if worker.vllm_config.parallel_config.world_size > 1:
            _surround(worker, "init_device", one_rank.other_ranks_absent)
        for name in _CALLS_THAT_COMPUTE:
            _surround(worker, name, shapes_only)


def _surround(
    worker: Any, name: str, context: Callable[[], contextlib.AbstractContextManager[None]]
) -> None:
    method = getattr(worker, name, None)
    if method is None:
        return

    @functools.wraps(method)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        with context():
            return method(*args, **kwargs)

    setattr(worker, name, surrounded)
