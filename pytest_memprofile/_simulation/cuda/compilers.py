"""Triton on the stand-in driver. No kernel would run, so none is compiled."""

import functools
from typing import Any

from pytest_memprofile._patching import replacing
from pytest_memprofile._simulation import cuda


@functools.cache
def install() -> None:
    for patch in _PATCHES:
        patch.apply_on_import()


def _launch(*_: object, warmup: bool, **__: object) -> None:
    if not warmup:
        cuda.launch_kernel()


def _device_properties(device: int) -> dict[str, int]:
    import torch

    properties: Any = torch.cuda.get_device_properties(device)
    return {
        "max_shared_mem": properties.shared_memory_per_block_optin,
        "max_num_regs": properties.regs_per_multiprocessor,
        "multiprocessor_count": properties.multi_processor_count,
        "warpSize": properties.warp_size,
    }


def _open_driver(utilities: Any) -> None:
    utilities.get_device_properties = _device_properties


_PATCHES = (
    replacing("triton.runtime.jit", "JITFunction.run", _launch),
    replacing("triton.runtime.autotuner", "Autotuner.run", _launch),
    replacing("triton.backends.nvidia.driver", "CudaUtils.__init__", _open_driver),
)
