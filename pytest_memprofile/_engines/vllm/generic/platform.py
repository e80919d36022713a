"""An out-of-tree vLLM platform whose device is metered host memory of a declared size."""

from typing import Any

import torch
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

from pytest_memprofile._devices.spec import active_spec
from pytest_memprofile._engines.vllm.generic.limits import ON_A_PRESET
from pytest_memprofile._engines.vllm.generic.versions import choose_runner
from pytest_memprofile._engines.vllm.weightless import inspect_models_here
from pytest_memprofile._errors import MemprofileError

_CAPABILITY = (8, 0)  # the first with bfloat16

choose_runner()


class VirtualPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"  # vLLM makes torch devices from it
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def pre_register_and_update(cls, parser: object = None) -> None:
        inspect_models_here.apply()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        # There are no device kernels to compile. Asked to compile, it traces the graphs and runs
        # them operator by operator, except in a dry run, which the tracer cannot enter.
        is_asked = isinstance(vllm_config.compilation_config.mode, int)  # not None or a placeholder
        if not is_asked or active_spec().dry_run:
            vllm_config.compilation_config.mode = CompilationMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from pytest_memprofile._engines.vllm.generic.adapting import configure

        model = vllm_config.model_config
        if model is not None and model.quantization:
            raise MemprofileError(
                f"the generic device has no kernels for {model.quantization} weights; {ON_A_PRESET}"
            )
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.VirtualWorker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        compilation = vllm_config.compilation_config
        compilation.custom_ops = ["none"]
        compilation.compile_sizes = compilation.compile_sizes or []  # vLLM sets it up with graphs
        passes = compilation.pass_config
        passes.fuse_norm_quant = passes.fuse_act_quant = False  # they exist only for GPUs
        vllm_config.scheduler_config.async_scheduling = False
        configure(vllm_config, active_spec())
        if vllm_config.lora_config is not None:
            raise MemprofileError(
                f"the generic device has no kernels for LoRA adapters; {ON_A_PRESET}"
            )

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return f"{__package__}.attention.VirtualAttentionBackend"

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Traced, attention would do for ever what it did in the profile run: nothing."""
        from vllm.config import get_current_vllm_config

        return bool(get_current_vllm_config().compilation_config.mode)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return active_spec().virtual_device().model

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return active_spec().total_bytes

    @classmethod
    def device_count(cls) -> int:
        return active_spec().count

    @classmethod
    def get_current_memory_usage(cls, device: object = None) -> int:
        return torch.accelerator.memory_allocated()

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        return DeviceCapability(*_CAPABILITY)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        torch.accelerator.set_device_index(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels need a GPU."""
