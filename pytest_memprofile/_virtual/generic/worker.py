"""vLLM's GPU worker with only device set-up, warm-up and the sleep allocator replaced."""

import contextlib
import gc
from typing import Any

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's own no-op streams, events and pinning
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.worker import block_table, gpu_worker
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from pytest_memprofile._virtual.activation import active_spec
from pytest_memprofile._virtual.memory import DeviceMemory, untouched_zeros
from pytest_memprofile._virtual.sleep import SleepPools


def compute_slot_mapping(
    table: Any, num_reqs: int, query_start_loc: torch.Tensor, positions: torch.Tensor
) -> None:
    """Stands in for the Triton kernel that finds each token's place in the KV cache."""
    tokens_of_request = query_start_loc[: num_reqs + 1].diff().long()
    request = torch.repeat_interleave(tokens_of_request)
    page = table.block_table.gpu[request, positions // table.block_size].long()
    slots = table.slot_mapping.gpu
    slots[: len(positions)] = page * table.block_size + positions % table.block_size
    slots[len(positions) :] = -1


class VirtualWorker(gpu_worker.Worker):
    def init_device(self) -> None:
        DeviceMemory(active_spec()).serve(torch.accelerator)
        block_table.BlockTable.compute_slot_mapping = compute_slot_mapping
        torch.accelerator.set_device_index(self.local_rank)
        self.device = torch.device("cpu")
        self._pools = SleepPools()
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        gpu_worker.set_random_seed(self.model_config.seed)
        gc.collect()
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = gpu_worker.request_memory(self.init_snapshot, self.cache_config)
        gpu_worker.init_workspace_manager(self.device, 1)
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        with untouched_zeros():
            super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> Any:
        """There are no kernels to tune and no graphs to capture."""
        gpu_worker.set_random_seed(self.model_config.seed)
        return gpu_worker.CompilationTimes(language_model=0.0, encoder=0.0)

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager[None]:
        if not self.model_config.enable_sleep_mode:
            return contextlib.nullcontext()
        return self._pools.use_memory_pool(tag)

    def _get_sleep_mode_backend(self) -> SleepPools:
        return self._pools
