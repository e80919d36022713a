"""All that is changed in vLLM and vllm-ascend themselves."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

import torch

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.native import library as native
from pytest_memprofile._virtual.ascend import chips, triton_kernels
from pytest_memprofile._virtual.ascend.imports import after_import, refuse_import


def install() -> None:
    # Without Triton and its own extension, vllm-ascend calls torch_npu's operators instead.
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    refuse_import("vllm_ascend.vllm_ascend_C", ImportError("the virtual NPU has no CANN"))
    # A build of vllm-ascend serves one family of chips, and a bare checkout serves none.
    build = ModuleType("vllm_ascend._build_info")
    vars(build).update(__device_type__=chips.family())
    sys.modules[build.__name__] = build

    after_import("vllm.triton_utils", _stand_in_for_kernels)
    after_import("vllm_ascend.platform", _configure_engines)
    after_import("vllm_ascend.attention.attention_mask", _build_masks_on_host)
    after_import("vllm_ascend.device_allocator.camem", _sleep_in_pools)
    after_import("vllm_ascend.worker.model_runner_v1", _leave_kv_cache_untouched)
    after_import("vllm_ascend.worker.worker", _host_workers)


def _stand_in_for_kernels(module: Any) -> None:
    module.triton.jit = triton_kernels.jit
    operator = triton_kernels.triton_split_qkv_rmsnorm_mrope
    setattr(torch.ops.vllm, operator.__name__, operator)


def _configure_engines(module: Any) -> None:
    from pytest_memprofile._virtual import hosting

    update = module.NPUPlatform.check_and_update_config.__func__

    @functools.wraps(update)
    def check_and_update_config(cls: type, vllm_config: Any) -> None:
        update(cls, vllm_config)
        if vllm_config.model_config and vllm_config.compilation_config.cudagraph_mode:
            raise MemprofileError(
                "the virtual NPU cannot capture ACL graphs; pass enforce_eager=True "
                "(--enforce-eager to vllm serve), or run this test on an NPU"
            )
        hosting.configure(vllm_config)

    module.NPUPlatform.check_and_update_config = classmethod(check_and_update_config)


def _build_masks_on_host(module: Any) -> None:
    """These two name no device until the mask is done, and here that would mean the NPU."""
    builder = inspect.getclosurevars(module.AttentionMaskBuilder).nonlocals["cls"]  # a singleton
    for name in ("get_attn_mask", "get_splitfuse_attn_mask"):
        setattr(builder, name, native.scope(on_host=True)(getattr(builder, name)))


def _sleep_in_pools(module: Any) -> None:
    from pytest_memprofile._virtual.ascend.sleep import SleepAllocator

    module.CaMemAllocator.instance = SleepAllocator()


def _leave_kv_cache_untouched(module: Any) -> None:
    from pytest_memprofile._virtual.memory import untouched_zeros

    runner = module.NPUModelRunner
    runner.initialize_kv_cache_tensors = untouched_zeros()(runner.initialize_kv_cache_tensors)


def _host_workers(module: Any) -> None:
    from pytest_memprofile._virtual.hosting import host_worker

    initialise = module.NPUWorker.__init__

    @functools.wraps(initialise)
    def __init__(worker: Any, *args: Any, **kwargs: Any) -> None:
        initialise(worker, *args, **kwargs)
        host_worker(worker)

    module.NPUWorker.__init__ = __init__
