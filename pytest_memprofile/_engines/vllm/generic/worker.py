"""vLLM's GPU worker with only device set-up, kernels, warm-up and the sleep allocator replaced."""

import contextlib
import gc
from typing import Any

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's own no-op streams, events and pinning
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.worker import gpu_worker

from pytest_memprofile._devices.spec import active_spec
from pytest_memprofile._engines.vllm.generic import versions
from pytest_memprofile._engines.vllm.generic.adapting import adapt_worker
from pytest_memprofile._engines.vllm.generic.host_memory import (
    HostBuffers,
    multimodal_batches_to_device,
)
from pytest_memprofile._engines.vllm.generic.kernels import experts, layers
from pytest_memprofile._simulation.generic.memory import DeviceMemory, untouched_zeros
from pytest_memprofile._simulation.generic.sleep import SleepPools


class VirtualWorker(gpu_worker.Worker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pools = self._sleep_mode_backend = SleepPools()
        self._spec = active_spec()
        adapt_worker(self, self._spec)

    def init_device(self) -> None:
        DeviceMemory(self._spec).serve(torch.accelerator)
        multimodal_batches_to_device.apply()
        torch.accelerator.set_device_index(self.local_rank)
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        gpu_worker.set_random_seed(self.model_config.seed)
        gc.collect()
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = gpu_worker.request_memory(self.init_snapshot, self.cache_config)
        with HostBuffers():
            versions.make_runner(self)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        experts.install()
        super().load_model(*args, **kwargs)
        layers.fuse_layers(self.model_runner.get_model())

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        with untouched_zeros(), HostBuffers():
            super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> Any:
        """There are no kernels to tune and no graphs to capture."""
        gpu_worker.set_random_seed(self.model_config.seed)
        return gpu_worker.CompilationTimes(language_model=0.0, encoder=0.0)

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager[None]:
        if not self.model_config.enable_sleep_mode:
            return contextlib.nullcontext()
        return self._pools.use_memory_pool(tag)
