"""An environment for each release that a log names, built on first use."""

import functools
import os
import subprocess
import sys
from importlib import metadata

from packaging.version import Version

from benchmarks.truth.cases import ROOT, Case

OLDEST_VLLM = Version("0.19.0")  # on which an estimate starts
_PYTHON = "3.12"  # that of vLLM's images, and the only one for which older wheels have DeepGEMM


def python_for(case: Case) -> str:
    logged = case["engine_version"] and Version(Version(case["engine_version"]).base_version)
    if case["vendor"] == "ascend":
        return _ascend(is_newest=bool(logged) and logged >= Version("0.35"))
    return _vllm(str(max(logged, OLDEST_VLLM))) if logged else sys.executable


def newest_vllm() -> str:
    return _own(".venv-newest")


def _ascend(is_newest: bool) -> str:
    """The virtual NPU runs two releases. Only the older has the V1 runner of earlier logs."""
    return _own(".venv-ascend-newest" if is_newest else ".venv-ascend")


def _own(folder: str) -> str:
    if not (ROOT / folder).exists():
        _run("make", folder.removeprefix("."))
    return str(ROOT / folder / "bin/python")


@functools.cache
def _vllm(release: str) -> str:
    if release == metadata.version("vllm"):
        return sys.executable
    uv, folder = os.environ.get("UV", "uv"), ROOT / ".tools/truth" / f"vllm-{release}"
    _run(uv, "venv", "--quiet", "--allow-existing", "--python", _PYTHON, folder)
    install = (
        "pip",
        "install",
        "--quiet",
        "--compile-bytecode",
        "--python",
        folder,
        "--editable",
        ".[cuda]",
    )
    _run(uv, *install, f"vllm=={release}")
    return str(folder / "bin/python")


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), cwd=ROOT, stdout=sys.stderr, check=True)
