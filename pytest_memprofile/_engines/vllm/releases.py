"""All that the probe assumes about vLLM's workers and their differences."""

import multiprocessing
from typing import Any

from pytest_memprofile._data.profile import PhaseName

PHASE_METHODS: dict[str, PhaseName] = {
    "init_device": "init",
    "load_model": "load",
    "determine_available_memory": "profile_run",
    "initialize_from_config": "kv_cache",
    "compile_or_warm_up_model": "warm_up",
}
REQUIRED_METHODS = (*PHASE_METHODS, "execute_model", "get_model", "shutdown")
# Work outside a step that can allocate. Not every worker has all of them.
OTHER_WORK = (
    "sample_tokens",
    "take_draft_token_ids",
    "execute_dummy_batch",
    "add_lora",
    "apply_model",
    "reload_weights",
    "wake_up",
)
# vllm-ascend shrinks the KV cache's budget here, to fit its own layout. That charges nobody.
KV_BUDGET_SCALING = "_scale_kv_cache_memory_for_multi_group"
# Shown beside our figures. Each worker keeps some of them.
ENGINE_FIGURES = {
    "requested": "requested_memory",
    "consumed": "total_consumed",
    "activation": "peak_activation_memory",
    "outside torch": "non_torch_memory",
    "graph estimate": "cudagraph_memory_estimate",
    "KV cache": "available_kv_cache_memory_bytes",
}


def memory_fraction(config: Any) -> float:
    """From 0.35, `gpu_memory_utilization` is None unless it was given."""
    cache = config.cache_config
    return float(cache.gpu_memory_utilization or cache.resolved_gpu_memory_utilization)


def engine_figures(worker: Any) -> dict[str, int]:
    figures = {name: getattr(worker, source, None) for name, source in ENGINE_FIGURES.items()}
    figures["weights"] = getattr(worker.model_runner, "model_memory_usage", None)
    return {name: int(value) for name, value in figures.items() if value}


def kv_cache_share(worker: Any) -> float:
    """The 310P worker gives its KV cache half of what is left, and keeps half for workspace."""
    return 0.5 if any(c.__name__ == "NPUWorker310" for c in type(worker).__mro__) else 1.0


def set_aside_bytes(worker: Any) -> int:
    """What the engine knowingly takes off its budget for later use."""
    estimates = ("cudagraph_memory_estimate", "npugraph_memory_estimate")
    multimodal = worker.vllm_config.model_config.multimodal_config
    for_images = int((getattr(multimodal, "mm_ipc_gpu_memory_gb", 0) or 0) * 2**30)
    return for_images + sum(int(getattr(worker, name, 0) or 0) for name in estimates)


def stated_kv_cache_bytes(worker: Any) -> int | None:
    if kv_cache_share(worker) != 1:  # the 310P worker ignores the setting
        return None
    return getattr(worker.vllm_config.cache_config, "kv_cache_memory_bytes", None) or None


def kv_cache_bytes(kv_cache_config: Any) -> int:
    tensors = kv_cache_config.kv_cache_tensors
    sizes = [int(t.size) for t in tensors if not getattr(t, "host_resident", False)]
    # Later releases lay all of them out in one allocation, and each states the size of that.
    return max(sizes) if sizes and hasattr(tensors[0], "layer_stride") else sum(sizes)


def kv_cache_tokens(kv_cache_config: Any) -> int | None:
    groups = kv_cache_config.kv_cache_groups
    if not groups:
        return None
    block_size = min(getattr(group, "kv_cache_spec", group).block_size for group in groups)
    return int(kv_cache_config.num_blocks // len(groups) * block_size)


def input_sizes(config: Any) -> dict[str, str]:
    return {
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "max_model_len": str(config.model_config.max_model_len),
        "max_num_batched_tokens": str(config.scheduler_config.max_num_batched_tokens),
        "max_num_seqs": str(config.scheduler_config.max_num_seqs),
    }


def leads_start_up(worker: Any) -> bool:
    """Whether this worker may wait for other engines. The rest of its engine waits for it."""
    config = worker.vllm_config
    paired = config.kv_transfer_config is not None  # may need its partner in order to start
    return bool(worker.rank == 0 and config.parallel_config.data_parallel_rank == 0 and not paired)


def is_engine_process() -> bool:
    return multiprocessing.current_process().name.startswith(("EngineCore", "VllmWorker"))
