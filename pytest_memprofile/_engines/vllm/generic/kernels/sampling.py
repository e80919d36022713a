"""Top-k and top-p, which a device does in place where plain torch sorts every row."""

from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.utils.math_utils import next_power_of_2
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from pytest_memprofile._meters.native import library as native

_KERNEL_FROM_ROWS = 8  # vLLM sorts smaller batches on a device too


def fuse_top_k_top_p(sampler: Any) -> None:
    """For the V1 runner's `TopKTopPSampler`."""
    sample = sampler.forward
    sampler.scratch = torch.empty(0)

    def forward(logits: torch.Tensor, generators: Any, k: Any, p: Any) -> Any:
        if len(logits) < _KERNEL_FROM_ROWS or (k is None and p is None):
            return sample(logits, generators, k, p)
        # The kernel keeps a row for each multiprocessor at work.
        rows = min(next_power_of_2(len(logits)), current_platform.num_compute_units())
        if len(sampler.scratch) < rows:
            sampler.scratch = logits.new_empty(rows, logits.shape[1])
        return sample(mask_in_place(logits, k, p), generators, None, None)

    sampler.forward = forward


def mask_in_place(logits: torch.Tensor, k: Any, p: Any, **_: Any) -> torch.Tensor:
    with native.scope(on_host=True):
        return logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))
