"""Compiles the driver against the CUDA headers that came with torch, once."""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from pytest_memprofile._compiler import cached, compiler, fingerprint, run_compiler
from pytest_memprofile._errors import MemprofileError

DRIVER, NVML = "libcuda.so.1", "libnvidia-ml.so.1"
SOURCES = Path(__file__).parent
_LEDGER = SOURCES.parents[1] / "_meters" / "native" / "ledger.h"
_SHARED = SOURCES.parent / "stand_in.h"

# These only launch kernels. They work in the workspace that torch gives them.
_BLAS_KERNEL = re.compile(r"cublas([SDCZH](gemm|gemv|dot|trsm)|Gemm|Dot)")
# Libraries whose memory is their own secret. Nothing in them runs without one of these.
_CLOSED_LIBRARIES = (
    *("cudnnCreate", "cufftCreate", "cusolverDnCreate", "cusparseCreate", "cusparseLtInit"),
    *("ncclCommInitAll", "ncclCommInitRank", "ncclCommInitRankConfig", "ncclGetUniqueId"),
)


@dataclass(frozen=True)
class _Headers:
    runtime: Path
    driver: Path
    blas: Path


def built_driver() -> Path:
    """The cached folder of libraries, which is built now if these headers have none yet."""
    headers = _find_headers()
    sources = [*SOURCES.glob("*.cpp"), *SOURCES.rglob("*.h"), _LEDGER, _SHARED, Path(__file__)]
    version = fingerprint([*sources, headers.runtime, headers.blas])
    return cached(f"cuda-{version}", lambda folder: _compile(headers, folder))


def _find_headers() -> _Headers:
    nvidia = importlib.util.find_spec("nvidia")
    folders = [Path(folder) for folder in (nvidia and nvidia.submodule_search_locations) or ()]
    major = _cuda_of_torch()
    # From CUDA 13 on, NVIDIA's wheels share one folder.
    layouts = [(f"cu{major}", f"cu{major}"), ("cuda_runtime", "cublas")]
    for folder in folders:
        for runtime, blas in layouts:
            include = folder / runtime / "include"
            files = include / "cuda_runtime_api.h", include / "cuda.h"
            headers = _Headers(*files, folder / blas / "include" / "cublas_api.h")
            if all(file.exists() for file in vars(headers).values()):
                return headers
    raise MemprofileError(
        f"the virtual CUDA device needs the headers in NVIDIA's wheels for CUDA {major}, "
        "which torch from PyPI brings; install that torch, or use virtual:4GiB"
    )


def _cuda_of_torch() -> str:
    torch = importlib.util.find_spec("torch")
    version = torch and torch.origin and Path(torch.origin).with_name("version.py").read_text()
    if found := re.search(r"^cuda\b.*= ['\"](\d+)\.", version or "", re.MULTILINE):
        return found[1]
    raise MemprofileError(
        "the virtual CUDA device needs a CUDA build of torch; install one, or use virtual:4GiB"
    )


def _remaining_functions(headers: _Headers) -> str:
    """A weak definition of every function, which the written ones override."""
    text = "".join(file.read_text(errors="replace") for file in vars(headers).values())
    declared = re.findall(r"(?:CUDARTAPI|CUDAAPI|CUBLASWINAPI)\s+(cu\w+)\s*\(", text)
    renamed = re.findall(r"#\s*define\s+cu\w+\s+(?:\w+\()?(cu\w+_v\d)\b", text)
    lines = ['#include "api.h"']
    for name in sorted({*declared, *renamed, *_CLOSED_LIBRARIES}):
        result = "count_launch()" if _BLAS_KERNEL.match(name) else f'no_answer("{name}")'
        lines.append(f"API __attribute__((weak)) int {name}() {{ return memprofile::{result}; }}")
    return "\n".join(lines)


def _compile(headers: _Headers, folder: Path) -> None:
    folder.mkdir()
    remaining, empty = folder / "remaining.cpp", folder / "empty.cpp"
    remaining.write_text(_remaining_functions(headers))
    empty.touch()
    includes = [f"-I{SOURCES}", *(f"-I{h.parent}" for h in (_LEDGER, _SHARED, headers.runtime))]
    flags = ["-std=c++20", "-pthread", "-fvisibility=hidden", "-Wl,-Bsymbolic", *includes]
    # Including cuda.h would declare the driver's functions a second time, with its own types.
    (version,) = re.findall(r"#define CUDA_VERSION (\d+)", headers.driver.read_text("latin-1"))
    flags.append(f"-DCUDA_VERSION={version}")
    _link(folder / DRIVER, *flags, *sorted(SOURCES.glob("*.cpp")), remaining, "-ldl")
    # NVML reads the driver's state, so its functions are there, and this library only needs it.
    _link(folder / NVML, empty, "-Wl,--no-as-needed,-rpath,$ORIGIN", folder / DRIVER)


def _link(library: Path, *arguments: str | Path) -> None:
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", str(library)]
    run_compiler([*compiler(), *flags, *map(str, arguments)], library, "the stand-in CUDA driver")
