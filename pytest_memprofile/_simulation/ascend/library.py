"""The Python side of the stand-in driver."""

import ctypes
import functools
import os
from ctypes import POINTER, c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

WorkRunner = ctypes.CFUNCTYPE(c_int, c_int64)

DRIVER = "libascendcl.so"
# A dry run computes tensors of fewer elements, since control flow may read them.
LARGE_FLOAT, LARGE_INTEGER = 2**14, 2**21


class ThreadState(ctypes.Structure):
    _fields_ = (("kernels_launched", c_int64), ("copies_are_kernels", c_bool))


class Answered(ctypes.Structure):
    _fields_ = (("operators", c_int64), ("catalogued", c_int64), ("largest_bytes", c_int64))


_SIGNATURES: dict[str, tuple[type | None, ...]] = {
    "memprofile_thread_state": (POINTER(ThreadState),),
    "memprofile_answered": (POINTER(Answered),),
    "memprofile_zero": (None, c_void_p, c_size_t),
    "memprofile_work_waits": (c_bool,),
    "memprofile_set_python_runner": (None, WorkRunner),
    "memprofile_enqueue": (None, c_int64),
    "memprofile_finished_work": (c_int64,),
    "memprofile_remove_strings": (None, c_void_p, c_void_p),
    "aclrtMemcpy": (c_int, c_void_p, c_size_t, c_void_p, c_size_t, c_int),
}


@functools.cache
def driver() -> ctypes.CDLL:
    """Loads all of CANN's names, since LD_LIBRARY_PATH is read only as a process starts."""
    folder = Path(os.environ["MEMPROFILE_NPU_TOOLKIT"], "lib64")
    loaded = ctypes.CDLL(str(folder / DRIVER))
    for other in folder.glob("*.so"):
        ctypes.CDLL(str(other))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def memcpy(destination: int, room: int, source: int, size: int, kind: int) -> int:
    return int(driver().aclrtMemcpy(destination, room, source, size, kind))
