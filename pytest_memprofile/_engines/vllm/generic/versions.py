"""All that differs between the vLLM releases that the generic platform runs."""

import functools
import importlib.util
import os
from pathlib import Path
from typing import Any

import torch

from pytest_memprofile._patching import replacing

_RUNNER_VARIABLE = "VLLM_USE_V2_MODEL_RUNNER"


@functools.cache
def _has_v1_runner() -> bool:
    package = importlib.util.find_spec("vllm")
    assert package is not None
    assert package.origin is not None
    return (Path(package.origin).parent / "v1/worker/gpu_model_runner.py").exists()


def choose_runner() -> None:
    """Call before vLLM looks for Triton. V1 needs none, so it is the default where it exists."""
    if not _has_v1_runner():
        os.environ.pop(_RUNNER_VARIABLE, None)
    elif os.environ.setdefault(_RUNNER_VARIABLE, "0") == "0":
        return
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM turns Triton off for want of a driver


def make_runner(worker: Any) -> None:
    from vllm.v1.worker import gpu_worker

    from pytest_memprofile._engines.vllm.generic.kernels import triton

    if hasattr(worker, "_init_workspace_and_model_runner"):
        worker._init_workspace_and_model_runner()
        triton.adapt(worker.model_runner)
        return
    gpu_worker.init_workspace_manager(worker.device, 1)
    if worker.use_v2_model_runner:
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        worker.model_runner = GPUModelRunner(worker.vllm_config, worker.device)
        triton.adapt(worker.model_runner)
    else:
        worker.model_runner = _make_v1_runner(worker)


def _make_v1_runner(worker: Any) -> Any:
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    from pytest_memprofile._engines.vllm.generic.kernels.sampling import fuse_top_k_top_p

    _slot_mapping.apply()
    runner = GPUModelRunner(worker.vllm_config, worker.device)
    fuse_top_k_top_p(runner.sampler.topk_topp_sampler)
    return runner


def _compute_slot_mapping(
    table: Any, num_reqs: int, query_start_loc: torch.Tensor, positions: torch.Tensor
) -> None:
    """Stands in for the Triton kernel that finds each token's place in the KV cache."""
    tokens_of_request = query_start_loc[: num_reqs + 1].diff().long()
    request = torch.repeat_interleave(tokens_of_request)
    page = table.block_table.gpu[request, positions // table.block_size].long()
    slots = table.slot_mapping.gpu
    slots[: len(positions)] = page * table.block_size + positions % table.block_size
    slots[len(positions) :] = -1


_slot_mapping = replacing(
    "vllm.v1.worker.block_table", "BlockTable.compute_slot_mapping", _compute_slot_mapping, "<0.34"
)


def keys_and_values(kv_cache: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each laid out [pages, page size, heads, size]."""
    if kv_cache.dim() == 5:  # the shape that our backend asks for
        return kv_cache.unbind(1)
    return kv_cache.transpose(1, 2).chunk(2, dim=-1)  # later releases fix the shape themselves
