"""The two bugs that this project starts from, put back into today's vLLM."""

import contextlib

import torch
from vllm.utils.mem_utils import memory_profiling
from vllm.v1.worker import gpu_worker


def profile_with_autograd(patch):
    """vllm-ascend pull request 1408: the profile run was not under torch.inference_mode()."""
    undecorated = gpu_worker.Worker.determine_available_memory.__wrapped__
    patch.setattr(gpu_worker.Worker, "determine_available_memory", undecorated)


def size_from_whole_process(patch):
    """vLLM pull request 10498 left this open: every LLM() in the process is counted."""
    _size_from(patch, lambda: torch.accelerator.memory_allocated())


def size_from_whole_device(patch):
    """Before that pull request: everything on the device is counted."""

    def used():
        free, total = torch.accelerator.get_memory_info()
        return total - free

    _size_from(patch, used)


def _size_from(patch, in_use):
    @contextlib.contextmanager
    def miscounting(*args, **kwargs):
        with memory_profiling(*args, **kwargs) as result:
            yield result
        result.non_kv_cache_memory = in_use() + result.transient_peak_headroom

    patch.setattr(gpu_worker, "memory_profiling", miscounting)
