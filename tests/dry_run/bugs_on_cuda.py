"""The two bugs that this project starts from, as workers of the newest vLLM."""

import inspect

import torch
from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker


class ProfilesWithAutograd(Worker):
    def determine_available_memory(self):
        for owner, name in (
            (Worker, "determine_available_memory"),
            (GPUModelRunner, "profile_run"),
            (EncoderRunner, "profile_encoder_cache"),
            (EncoderRunner, "execute_mm_encoder"),
        ):
            setattr(owner, name, inspect.unwrap(getattr(owner, name)))
        return super().determine_available_memory()


class SizesFromWholeDevice(Worker):
    def determine_available_memory(self):
        super().determine_available_memory()
        free, total = torch.cuda.mem_get_info()
        in_use = total - free + self.peak_activation_memory
        self.available_kv_cache_memory_bytes = int(self.requested_memory - in_use)
        return self.available_kv_cache_memory_bytes
