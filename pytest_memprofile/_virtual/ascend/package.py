"""Assembles the packages torch_npu and acl, and attaches them to torch."""

import functools
import inspect
import re
from typing import NoReturn

import torch

from pytest_memprofile._meters.native import library as native
from pytest_memprofile._meters.native import statistics
from pytest_memprofile._virtual.ascend import (
    adaptations,
    attention,
    hccl,
    operators,
    placement,
    rotary,
    runtime,
)
from pytest_memprofile._virtual.ascend.fused import no_stand_in
from pytest_memprofile._virtual.ascend.imports import provide

_OPERATOR_NAME = re.compile(r"_?npu_\w+|empty_with_format")

OPERATORS = {
    name: function
    for module in (attention, operators, rotary)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if _OPERATOR_NAME.fullmatch(name)
}


def install() -> None:
    provide(
        "torch_npu",
        **OPERATORS,
        __version__=f"{torch.__version__.partition('+')[0]}+virtual",
        virtual_process_bytes=_process_bytes,
        __getattr__=_missing_operator,
    )
    provide("torch_npu.npu", runtime)
    provide(
        "torch_npu._C",
        _npu_memoryStats=statistics.memory_stats,
        _npu_resetPeakMemoryStats=statistics.reset_peak,
        _NPUTaskGroupHandle=_absent("torch_npu._C._NPUTaskGroupHandle"),
    )
    provide("torch_npu._C._distributed_c10d", ProcessGroupHCCL=hccl.ProcessGroupHCCL)
    provide("torch_npu.op_plugin.atb._atb_ops", _register_atb_extensions=lambda: None)
    provide("torch_npu.profiler.dynamic_profile", step=_absent("torch_npu.profiler"))
    provide("acl.rt", memcpy=_absent("acl.rt.memcpy"))

    # vllm-ascend names these in annotations, which are evaluated as it is imported.
    for name in ("NPUGraph", "ExternalEvent"):
        setattr(runtime, name, _absent(f"torch.npu.{name}"))
    provide(
        "torch_npu.npu.memory",
        _snapshot=statistics.snapshot,
        NPUPluggableAllocator=_absent("torch.npu.NPUPluggableAllocator"),
    )

    placement.install()
    hccl.install()
    torch.version.cann = None  # type: ignore[attr-defined]
    # As on hardware, torch.accelerator's memory functions are left for vllm-ascend to redirect.
    vars(torch.accelerator).update(
        current_device_index=runtime.current_device,
        is_available=lambda: False,  # or Dynamo asks the device for real streams
        set_device_index=runtime.set_device,
        synchronize=runtime.synchronize,
    )
    adaptations.install()


def _process_bytes(index: int) -> int:
    """What npu-smi would show for this process. The NPU meter knows the stand-in by this."""
    return int(native.library().mp_process_used(index))


def _absent(name: str) -> type:
    """Something that can be imported and named in annotations, and fails when it is called."""

    def fail(*args: object, **kwargs: object) -> NoReturn:
        raise no_stand_in(name)

    return type(name.rpartition(".")[2], (), {"__new__": fail})


@functools.cache
def _missing_operator(name: str) -> type:
    if not _OPERATOR_NAME.fullmatch(name):
        raise AttributeError(f"the virtual NPU has no stand-in for torch_npu.{name}")
    return _absent(f"torch_npu.{name}")
