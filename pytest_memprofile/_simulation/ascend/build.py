"""Builds a folder that looks like CANN's to the installed torch_npu and vllm-ascend.

driver/ has the functions that must answer. The rest are generated from the names in the installed
binaries: kernels launch nothing, workspaces.py gives sizes, those listed here succeed, and any
other fails by name.
"""

import re
import shlex
import subprocess
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from pytest_memprofile._compiler import cached, compiler, fingerprint, run_compiler
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._simulation.ascend import workspaces
from pytest_memprofile._simulation.ascend.library import DRIVER

_HERE = Path(__file__).parent
_SOURCES = sorted((_HERE / "driver").glob("*.*"))
_LEDGER = _HERE.parent.parent / "_meters/native/ledger.h"
_SHARED = _HERE.parent / "stand_in.h"
_NPU_SMI = _HERE / "npu_smi.py"
_PROGRAMS = {  # and what each gives Python
    "npu-smi": '-IS "${0%/*}/npu_smi.py"',
    "mooncake_master": f"-c 'from {__package__} import kv_pools; kv_pools.mooncake_master()'",
}

# Opened by name, so no binary lists them as needed. The last two lead to a real card's driver.
_OPENED = ("opapi", "nnopbase", "ascend_dump", "ascend_hal", "dcmi")
_NOT_CANN = re.compile(r"lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s|c10|torch\w*)\.so|ld-linux")

_CANN_NAME = rb"(?<=\0)(?:acl[a-zA-Z]|Atb[A-Z]|Hccl[A-Z]|Msprof[A-Z]|rt[A-Z])\w+(?=\0)"
_CANN_LINKED = re.compile(r"acl|Hccl|Msprof|rt[A-Z]|mm[A-Z]|Dlog|CheckLog|\w+_s$|_ZNK?\d")
_KERNEL = re.compile(
    r"aclnn|Atb|aclRfft|aclStft|aclopCompileAndExecute|aclrtLaunchKernel|aclrtCmo"
    r"|rt(VectorCore)?KernelLaunch"
)
# These only make something to hand to a kernel.
_MAKES_HANDLE = re.compile(r"aclCreate|aclopCreate")
_HAS_NO_EFFECT = re.compile(
    r"acl(Finalize|AppLog|Destroy\w+|Set\w+|opSet\w+|opDestroy\w+|mdlFinalizeDump)$"
    r"|aclrt(Set|CtxSet|Reset|Synchronize|Destroy|Subscribe|UnSubscribe|Use|Unuse|Binary)\w+"
    r"|aclrt(DeviceEnablePeerAccess|HostRegisterV2|HostUnregister|RegStreamStateCallback)$"
    r"|aclrt(GetLastError|PeekAtLastError|GetFunctionAddr|GetHardwareSyncAddr)$"
    r"|aclmdlRICaptureThreadExchangeMode|aclprofRegister|HcclSetConfig|_ZN3atb\d+Destroy"
    r"|_ZN3atb5Utils|_ZN2ge12AscendString|rt(DevBinary\w+|Function\w+|GetC2cCtrlAddr)"
    r"|rtRegisterAllKernel|rtRegStreamStateCallback|Msprof|Dlog|CheckLog|mmGetTid"
)
# torch_npu does without these, and then works the answer out itself.
_LEFT_OUT = re.compile(r"NpuFormatCast|aclrtGetMemUsageInfo|aclrtGetErrorVerbose|aclGetCannAttr")


def built_toolkit() -> Path:
    """The cached folder, which is built now if these packages have none yet."""
    binaries = _binaries()
    built_for = [(str(binary), binary.stat().st_size) for binary in binaries]
    version = fingerprint(
        [*_SOURCES, _LEDGER, _SHARED, _NPU_SMI, Path(__file__), Path(workspaces.__file__)],
        built_for,
    )
    return cached(f"cann-{version}", lambda folder: _build(folder, binaries))


def _binaries() -> list[Path]:
    """Found through the installed distributions, which a checkout on the path cannot hide."""
    patterns = {
        "torch-npu": ("torch_npu/lib/*.so", "torch_npu/_C*.so"),
        "vllm-ascend": ("vllm_ascend/vllm_ascend_C*.so", "vllm_ascend/lib*kernels.so"),
    }
    return sorted(
        binary
        for name, globs in patterns.items()
        for distribution in metadata.distributions(name=name)
        for pattern in globs
        for binary in Path(str(distribution.locate_file(""))).glob(pattern)
    )


def _build(toolkit: Path, binaries: list[Path]) -> None:
    for folder in ("bin", "compiler", "lib64", "opp", "runtime"):  # torch_npu looks for each
        (toolkit / folder).mkdir(mode=0o700, parents=True)
    generated = toolkit / "generated.cpp"
    generated.write_text("\n".join(_generate(binaries)))

    def compile_(output: Path, *arguments: object) -> str:
        command = [*compiler(), *map(str, arguments), "-o", str(output)]
        run_compiler(command, output, "the virtual NPU's driver")
        return str(output)

    def compile_part(source: Path) -> str:
        flags = ("-std=c++20", "-fPIC", "-c", "-O0" if source == generated else "-O1")
        includes = (f"-I{header.parent}" for header in (_LEDGER, _SHARED, _SOURCES[0]))
        return compile_(toolkit / f"{source.stem}.o", *flags, *includes, source)

    def link(name: str, *inputs: object) -> None:
        compile_(toolkit / "lib64" / name, "-shared", "-pthread", f"-Wl,-soname,{name}", *inputs)

    with ThreadPoolExecutor() as pool:
        sources = [generated, *(source for source in _SOURCES if source.suffix == ".cpp")]
        link(DRIVER, *pool.map(compile_part, sources))
    # The others are empty, and lead to the first.
    for name in _libraries(binaries) - {DRIVER}:
        link(name, "-nostdlib", "-Wl,--no-as-needed", toolkit / "lib64" / DRIVER)
    (toolkit / "bin/npu_smi.py").write_bytes(_NPU_SMI.read_bytes())
    for name, arguments in _PROGRAMS.items():
        program = toolkit / "bin" / name
        program.write_text(f'#!/bin/sh\nexec "$MEMPROFILE_NPU_PYTHON" {arguments} "$@"\n')
        program.chmod(0o700)


def _libraries(binaries: list[Path]) -> set[str]:
    needed = set(re.findall(r"NEEDED +(\S+)", _inspect("objdump", "-p", *binaries)))
    shipped = {binary.name for binary in binaries}
    linked = {name for name in needed - shipped if re.fullmatch(r"lib\w+\.so", name)}
    return {name for name in linked if not _NOT_CANN.match(name)} | {f"lib{n}.so" for n in _OPENED}


def _generate(binaries: list[Path]) -> Iterator[str]:
    yield '#include "workspaces.h"'
    yield 'namespace ascend::workspaces { extern "C" {'
    yield "long memprofile_launch_kernel(), memprofile_refuse(const char*);"
    written = "".join(source.read_text() for source in _SOURCES)
    sized = dict(workspaces.size_functions())
    for name in sorted(_functions(binaries) - set(re.findall(r"(?m)^\S[^(=]* (\w+)\(", written))):
        if name in sized:
            yield sized[name]
        elif not _LEFT_OUT.search(name):
            body = f"{_statics(name)}return {_body(name)};"
            yield f"long {name}(void* first, void* second) {{ {body} }}"
    yield "} }"


def _statics(name: str) -> str:
    if name.startswith("_ZN3atb15CreateOperation"):
        return f"static AtbOperation operation{{.size = {workspaces.atb_size_function(name)}}}; "
    is_operator = name.startswith(("aclnn", "Atb")) and not name.endswith("Size")
    return "static bool has_run; note_operator(has_run); " if is_operator else ""


def _body(name: str) -> str:
    if name.startswith("_ZN3atb13CreateContext"):
        return "create_atb_context(first)"
    if name.startswith("_ZN3atb15CreateOperation"):
        return "create_atb_operation(second, operation)"
    if _KERNEL.match(name):  # the caller has set the workspace's size to 0 already
        return "0" if name.endswith("WorkspaceSize") else "memprofile_launch_kernel()"
    if _MAKES_HANDLE.match(name):
        return "1"
    return "0" if _HAS_NO_EFFECT.match(name) else f'memprofile_refuse("{name}")'


def _functions(binaries: list[Path]) -> set[str]:
    # Most are found with dlsym, so their names are only strings.
    names = {name.decode() for b in binaries for name in re.findall(_CANN_NAME, b.read_bytes())}
    names |= {f"{n}GetWorkspaceSize" for n in names if _KERNEL.match(n) and not n.endswith("Size")}
    undefined = {name for name in _symbols("--undefined-only", binaries) if "@" not in name}
    linked = {
        name
        for name in undefined
        if _CANN_LINKED.match(name) and not re.match(r"_ZNK?(2at|3c10|4c10d|5torch|6caffe2)", name)
    }
    return (names | linked) - _symbols("--defined-only", binaries)


def _symbols(which: str, binaries: Iterable[Path]) -> set[str]:
    return set(re.findall(r"(?m) \w (\S+)$", _inspect("nm", "--dynamic", which, *binaries)))


def _inspect(*command: str | Path) -> str:
    try:
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise MemprofileError(
            f"cannot read torch_npu's binaries with {shlex.quote(str(command[0]))} ({error}); "
            "install binutils"
        ) from None
