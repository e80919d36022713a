"""Holds the names that the NPU and CUDA meters use against the real packages."""

import ast
import inspect
import operator
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pytest_memprofile._backends.cuda import nvml
from pytest_memprofile._backends.cuda.allocator import CudaAllocator
from pytest_memprofile._backends.npu.allocator import NpuAllocator
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._meters import accelerator
from pytest_memprofile._meters.accelerator.allocator import Allocator
from pytest_memprofile._meters.accelerator.counters import Levels

TORCH_NPU = "torch-npu==2.10.0.post4"
# What the meter looks up or compares with in statistics and snapshots.
KEYS = {
    *("allocation", "all", "current", "peak", "allocated"),
    *("segments", "device", "blocks", "address", "size", "requested_size", "state", "frames"),
    *("inactive", "active_allocated", "device_traces", "action", "addr", "alloc"),
    *("free_completed", "filename", "line", "name", "total_size", "segment_pool_id"),
}
BYTE_STATISTICS = {f"{name}_bytes" for name in Levels._fields}


def api_names(*classes):
    source = "".join(map(inspect.getsource, classes))
    return set(re.findall(r"self\.api\.([\w.]+)\(", source))


def bindings_of(used):
    wrapped = [*used.statistics_readers, *used.peak_resetters, *used.history_switches]
    return {name for _, name in [*wrapped, *used.cache_emptiers, used._history_query]}


def missing_strings(wanted, *binaries):
    """A linker may store a string as the tail of a longer one, so only its end is certain."""
    return {text for text in wanted if not any(f"{text}\0".encode() in data for data in binaries)}


def test_every_key_that_the_meter_looks_up_is_listed_here():
    looked_up = {
        node.slice.value
        for path in Path(accelerator.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Subscript) and isinstance(getattr(node.slice, "value", 0), str)
    }
    assert {"segments", "requested_size"} < looked_up - {"cuda", "npu"} <= KEYS | BYTE_STATISTICS


def test_torch_cuda_has_the_functions():
    names = api_names(Allocator, CudaAllocator)
    assert "memory._snapshot" in names
    for name in names:
        assert callable(operator.attrgetter(name)(torch.cuda))


@pytest.mark.skipif(not torch.version.cuda, reason="torch is not a CUDA build")
def test_a_cuda_build_has_the_bindings_and_keys():
    real = set(dir(torch._C))
    assert bindings_of(CudaAllocator(DeviceSpec("cuda"))) < real
    assert "_cuda_getDeviceCount" in real
    assert hasattr(torch._C._CudaDeviceProperties, "uuid")
    library = (Path(torch.__file__).parent / "lib" / "libtorch_python.so").read_bytes()
    assert not missing_strings(KEYS | BYTE_STATISTICS, library)


def test_nvml_has_the_functions():
    pynvml = pytest.importorskip("pynvml")
    names = set(re.findall(r"nvml\.(nvml\w+|NVML\w+)", inspect.getsource(nvml)))
    assert {"nvmlInit", "NVMLError"} < names < set(dir(pynvml))
    assert {"pid", "usedGpuMemory"} < dict(pynvml.c_nvmlProcessInfo_t._fields_).keys()


@pytest.fixture(scope="module")
def wheel():
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = caches / "pytest-memprofile-tests" / TORCH_NPU
    if not any(folder.glob("*.whl")):
        # An environment made by uv has no pip, but the interpreter behind it usually does.
        for python in (sys.executable, Path(sys.base_prefix, "bin", "python3")):
            command = ["download", "--no-deps", "--only-binary=:all:", "-d", folder, TORCH_NPU]
            result = subprocess.run([python, "-m", "pip", *command], capture_output=True, text=True)
            if result.returncode == 0:
                break
        else:
            pytest.skip(f"cannot download {TORCH_NPU}: {result.stderr.strip()[-200:]}")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        yield archive


def functions_in(wheel, *files):
    trees = (ast.parse(wheel.read(f"torch_npu/npu/{file}")) for file in files)
    return {f.name: f for tree in trees for f in tree.body if isinstance(f, ast.FunctionDef)}


@pytest.mark.slow
def test_torch_npu_has_the_functions(wheel):
    exported = re.search(
        r"__all__ = (\[.*?\])", wheel.read("torch_npu/npu/__init__.py").decode(), re.S
    )
    defined = functions_in(wheel, "__init__.py", "utils.py", "memory.py")
    for name in api_names(Allocator, NpuAllocator):
        if name.startswith("memory."):
            assert name.removeprefix("memory.") in functions_in(wheel, "memory.py")
        else:
            assert name in defined
            assert name in ast.literal_eval(exported[1])


@pytest.mark.slow
def test_torch_npu_has_the_bindings_and_keys(wheel, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=None, _C=None))
    bindings = bindings_of(NpuAllocator(DeviceSpec("npu")))
    own = {name for name in bindings if not name.startswith("_accelerator")}
    wanted = own | KEYS | BYTE_STATISTICS | {"workspace_snapshot"}
    library = wheel.read("torch_npu/lib/libtorch_npu.so")
    assert missing_strings(wanted | {"_npu_noSuchBinding"}, library) == {"_npu_noSuchBinding"}
