"""Compiles the native meter against the installed torch, once."""

import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

import torch

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._private_files import private_folder, user_temp_folder

SOURCES = Path(__file__).parent
_COMPILE_SECONDS = 300


def built_library() -> Path:
    """The cached library, which is built now if this torch has none yet."""
    name = f"meter-{_fingerprint()}.so"
    try:
        return _find_or_build(_cache_folder() / name)
    except OSError as cache_error:  # a read-only home is common in CI containers
        try:
            return _find_or_build(user_temp_folder() / name)
        except OSError as error:
            raise MemprofileError(
                f"cannot store the compiled meter ({cache_error}; {error}); "
                "set MEMPROFILE_CACHE_DIR to a folder that you can write to"
            ) from None


def compile_command(source: Path, output: Path, *flags: str) -> list[str]:
    root = Path(torch.__file__).parent
    return [
        *_compiler(),
        *("-std=c++20", "-pthread", *flags),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{root / 'include'}", str(source), f"-L{root / 'lib'}", "-lc10", "-o", str(output)),
    ]


def _cache_folder() -> Path:
    if chosen := os.environ.get("MEMPROFILE_CACHE_DIR"):
        return private_folder(Path(chosen).absolute())
    try:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return private_folder(caches.absolute() / "pytest-memprofile")
    except (RuntimeError, MemprofileError):  # a container's user with no home, or with root's
        return user_temp_folder()


def _fingerprint() -> str:
    built_for = (
        torch.__version__,
        torch.version.git_version,
        platform.machine(),
        platform.libc_ver(),
    )
    digest = hashlib.sha256(repr(built_for).encode())
    for source in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _find_or_build(library: Path) -> Path:
    if not library.exists():
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                # A killed builder's compiler may still be writing to its own.
                partial = library.with_suffix(f".{os.getpid()}.partial")
                try:
                    _compile(partial)
                    partial.replace(library)
                finally:
                    partial.unlink(missing_ok=True)
    return library


def _compiler() -> list[str]:
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise MemprofileError(f"cannot read CXX as a command ({error}); correct it") from None
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise MemprofileError(
        f"the virtual device needs a C++ compiler once, and {missing}; install one "
        "(`apt-get install g++` or `dnf install gcc-c++`), or name yours in CXX"
    )


def _compile(output: Path) -> None:
    command = compile_command(SOURCES / "meter.cpp", output, "-O2", "-shared", "-fPIC")
    output.write_bytes(b"")  # so that a read-only folder is not blamed on the compiler
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_COMPILE_SECONDS
        )
    except subprocess.TimeoutExpired:
        said = f"it had not finished after {_COMPILE_SECONDS} s"
    except OSError as error:
        said = str(error)
    else:
        if result.returncode == 0 and output.exists() and output.stat().st_size:
            return
        said = result.stderr[-2000:].strip() or f"it exited with status {result.returncode}"
    raise MemprofileError(
        f"the meter did not compile against torch {torch.__version__}; it needs C++20 "
        f"(g++ 10 or later), and CXX chooses the compiler\n$ {shlex.join(command)}\n{said}"
    )
