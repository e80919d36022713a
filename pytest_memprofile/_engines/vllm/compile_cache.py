"""Keys vLLM's compile cache on the code that compiles.

vLLM's own key has version numbers and the files that were traced. An edit to a compiler's pass
changes neither, so a graph from before the edit would be loaded and measured.
"""

import functools
import sys
from pathlib import Path
from typing import Any

from pytest_memprofile._compiler import fingerprint
from pytest_memprofile._patching import Function, wrapping


@wrapping("vllm.envs", "compile_factors")
def key_on_sources(factors: Function) -> dict[str, Any]:
    packages = (sys.modules.get(name) for name in ("vllm", "vllm_ascend"))
    sources = [_sources_of(Path(p.__file__).parent) for p in packages if p and p.__file__]
    return {**factors(), "memprofile_sources": " ".join(sources)}


@functools.cache
def _sources_of(package: Path) -> str:
    return fingerprint(package.rglob("*.py"))
