"""Lets torch_npu load beside a CUDA build of torch, which is the only kind on PyPI for x86_64."""

import ctypes
from pathlib import Path
from typing import Any

from pytest_memprofile._patching import Function, replacing, wrapping
from pytest_memprofile._simulation.ascend.library import driver

_ALL_KEYS = "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev"
_CUDA_KEYS = "_ZZN3c104cuda20CUDACachingAllocator19CUDAAllocatorConfig7getKeysB5cxx11EvE4keys"


# Or each look at the current stream would search for NVML, and might find a real GPU.
_not_compiled = replacing("torch.cuda", "_is_compiled", lambda: False)


def hide_cuda(torch: Any) -> None:
    if torch.version.cuda:
        _no_accelerator.apply()
        _not_compiled.apply()
        _release_allocator_settings(Path(torch.__file__).with_name("lib"))


@wrapping("torch", "_C._get_accelerator")
def _no_accelerator(get_accelerator: Function, *args: object) -> object:
    """torch_npu refuses to be imported where torch names another."""
    device = get_accelerator(*args)
    return type(device)("cpu") if device.type == "cuda" else device


def _release_allocator_settings(libraries: Path) -> None:
    """From torch 2.13 both allocators claim some names in PYTORCH_ALLOC_CONF, which aborts."""
    c10, c10_cuda = (ctypes.CDLL(str(libraries / name)) for name in ("libc10.so", "libc10_cuda.so"))
    if hasattr(c10, _ALL_KEYS) and hasattr(c10_cuda, _CUDA_KEYS):
        all_keys = c10[_ALL_KEYS]
        all_keys.restype = ctypes.c_void_p
        driver().memprofile_remove_strings(all_keys(), c10_cuda[_CUDA_KEYS])
