"""What an engine and its worker need on the generic device."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from pytest_memprofile._devices.spec import DeviceSpec, spec_from_environment
from pytest_memprofile._engines.vllm import one_rank
from pytest_memprofile._engines.vllm.generic.host_memory import multimodal_processing_on_host
from pytest_memprofile._engines.vllm.generic.limits import refuse_unmodelled
from pytest_memprofile._engines.vllm.weightless import load_no_weights
from pytest_memprofile._meters.native import library as native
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
    outside = _OutsideTorch(spec, worker.vllm_config.parallel_config.tensor_parallel_size)
    _surround(worker, "load_model", outside.taken_before)
    _surround(worker, "shutdown", outside.returned_after)
    weakref.finalize(worker, outside.abandon).atexit = False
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


class _OutsideTorch:
    """The preset's figure for what libraries allocate behind torch's back."""

    def __init__(self, spec: DeviceSpec, ranks: int) -> None:
        self._spec = spec
        self._size = self._spec.preset.outside_torch(ranks) if self._spec.preset else 0
        self._device: int | None = None

    @contextlib.contextmanager
    def taken_before(self) -> Iterator[None]:
        if self._size and self._device is None:
            device = max(native.library().mp_current_device(), 0)
            if not native.library().mp_charge(device, self._size):
                raise RuntimeError("too many processes share the virtual device")
            self._device = device
        yield

    @contextlib.contextmanager
    def returned_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._give_back()

    def abandon(self) -> None:
        """For a worker that is collected without a shutdown, while anyone's account may be open."""
        native.library().mp_enter(None, native.HOST)
        self._give_back()
        native.library().mp_exit()

    def _give_back(self) -> None:
        if self._device is not None and spec_from_environment() == self._spec:
            native.library().mp_charge(self._device, -self._size)
        self._device = None
