"""Compiles the meters' native parts against the installed torch, once."""

from functools import partial
from pathlib import Path

import torch

from pytest_memprofile._compiler import cached, compiler, fingerprint, run_compiler

SOURCES = Path(__file__).parent


def built_library(name: str = "meter") -> Path:
    """The cached library, which is built now if this torch has none yet."""
    sources = [*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")]
    version = fingerprint(sources, torch.__version__, torch.version.git_version)
    return cached(f"{name}-{version}.so", partial(_compile, name))


def compile_command(source: Path, output: Path, *flags: str) -> list[str]:
    root = Path(torch.__file__).parent
    return [
        *compiler(),
        *("-std=c++20", "-pthread", *flags),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{root / 'include'}", str(source), f"-L{root / 'lib'}", "-lc10", "-o", str(output)),
    ]


def _compile(name: str, output: Path) -> None:
    command = compile_command(SOURCES / f"{name}.cpp", output, "-O2", "-shared", "-fPIC")
    run_compiler(command, output, f"the meter for torch {torch.__version__}")
