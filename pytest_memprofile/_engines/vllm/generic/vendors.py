"""What a preset's vendor adds to vLLM's own worker."""

from typing import Any

import torch
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from pytest_memprofile._data.sizes import KiB, MiB
from pytest_memprofile._devices.presets import Preset


def imitate(preset: Preset, runner: Any) -> None:
    """Call once the model is loaded."""
    (_imitate_vllm_ascend if preset.vendor == "ascend" else _imitate_cuda)(preset, runner)


def _imitate_cuda(preset: Preset, runner: Any) -> None:
    """torch takes cuBLAS's workspace from its own allocator, at the first product."""
    size = 32 * MiB if preset.capability == (9, 0) else 8 * MiB + 128 * KiB
    profile_run = runner.profile_run

    def profile_run_with_workspace(*args: Any, **kwargs: Any) -> Any:
        runner.get_model().blas_workspace = torch.empty(size, dtype=torch.uint8)
        return profile_run(*args, **kwargs)

    runner.profile_run = profile_run_with_workspace


def _imitate_vllm_ascend(preset: Preset, runner: Any) -> None:
    """Its profile run stops at the logits, and it keeps cosines and sines at full width too."""
    runner._dummy_sampler_run = lambda hidden_states: runner.model.compute_logits(hidden_states)
    for module in runner.get_model().modules():
        if type(module) is RotaryEmbedding:
            module.full_width = module.cos_sin_cache.new_empty(2, *module.cos_sin_cache.shape)
            runner.model_memory_usage += module.full_width.nbytes
            return
