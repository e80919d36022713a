"""The two bugs that this project starts from, put back into today's vllm-ascend."""

import inspect

import torch
from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_ascend.worker.v2.model_runner import NPUModelRunner
from vllm_ascend.worker.worker import NPUWorker


class ProfilesWithAutograd(NPUWorker):
    """vllm-ascend pull request 1408: the profile run was not under torch.inference_mode()."""

    def determine_available_memory(self):
        for owner, name in (
            (NPUWorker, "determine_available_memory"),
            (NPUModelRunner, "profile_run"),
            (GPUModelRunner, "profile_run"),
            (EncoderRunner, "profile_encoder_cache"),
            (EncoderRunner, "execute_mm_encoder"),
        ):
            setattr(owner, name, inspect.unwrap(getattr(owner, name)))
        return super().determine_available_memory()


class SizesFromWholeDevice(NPUWorker):
    """Before pull request 7427: all that the device held outside torch was the instance's."""

    def determine_available_memory(self):
        super().determine_available_memory()
        free, total = torch.npu.mem_get_info()
        in_use = total - free + self.peak_activation_memory
        self.available_kv_cache_memory_bytes = int(self.requested_memory - in_use)
        return self.available_kv_cache_memory_bytes
