"""Compiles the native parts on first use, and keeps them in the user's cache."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._private_files import private_folder, user_temp_folder

_COMPILE_SECONDS = 300


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """The file or folder of this name in the cache. If it is missing, `build` writes it."""
    try:
        return _find_or_build(cache_folder() / name, build)
    except OSError as cache_error:  # a read-only home is common in CI containers
        try:
            return _find_or_build(user_temp_folder() / name, build)
        except OSError as error:
            raise MemprofileError(
                f"cannot store {name} ({cache_error}; {error}); "
                "set MEMPROFILE_CACHE_DIR to a folder that you can write to"
            ) from None


def fingerprint(sources: Iterable[Path], *built_for: object) -> str:
    digest = hashlib.sha256(repr((built_for, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(sources):
        digest.update(os.fsencode(source.name) + b"\0" + source.read_bytes())
    return digest.hexdigest()[:16]


def compiler() -> list[str]:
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


def run_compiler(command: list[str], output: Path, what: str) -> None:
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
        f"{what} did not compile; it needs C++20 (g++ 10 or later), and CXX chooses the compiler\n"
        f"$ {shlex.join(command)}\n{said}"
    )


def cache_folder() -> Path:
    if chosen := os.environ.get("MEMPROFILE_CACHE_DIR"):
        return private_folder(Path(chosen).absolute())
    try:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return private_folder(caches.absolute() / "pytest-memprofile")
    except (RuntimeError, MemprofileError):  # a container's user with no home, or with root's
        return user_temp_folder()


def _find_or_build(target: Path, build: Callable[[Path], None]) -> Path:
    if not target.exists():
        from filelock import FileLock  # imports asyncio, which every process of a run would pay for

        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                # A killed builder's compiler may still be writing to its own.
                partial = target.with_suffix(f".{os.getpid()}.partial")
                try:
                    build(partial)
                    partial.replace(target)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
                    partial.unlink(missing_ok=True)
    return target
