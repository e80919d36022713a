"""What a gated engine costs on the virtual NPU. Exits with 1 if a target is missed.

python -m benchmarks.ascend_cost, in the environment of `make test-ascend-newest`
"""

import importlib
import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from pytest_memprofile._data.sizes import GiB
from tests import full_size

RESIDENT_TARGET = 1.5 * GiB
ON_ONE_CARD = {"gpu_memory_utilization": 0.99, "max_model_len": 8192}
ENGINES = {  # arguments, and the target in seconds
    "Qwen/Qwen3-30B-A3B": ({"enforce_eager": True, **ON_ONE_CARD}, 20),
    "Qwen/Qwen3-0.6B": ({}, 60),
}


@pytest.mark.parametrize("model", ENGINES)
def test_start(memprofile, model):
    """Run by `main`, in a pytest of its own for each model."""
    importlib.import_module("vllm.entrypoints.llm")
    importlib.import_module("vllm.plugins").load_general_plugins()
    importlib.import_module("vllm_ascend.worker.worker")
    began = time.perf_counter()
    memprofile.vllm(full_size.folder_of(model), **ENGINES[model][0])
    cost = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path(os.environ["VLLM_CACHE_ROOT"], "cost.json").write_text(json.dumps(cost))


def cost_of(model: str) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as cold:
        flags = [
            "--memprofile-report-only",
            "--memprofile-dry-run",
            "--memprofile-device=virtual:910b3",
        ]
        command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_start[{model}]", *flags]
        caches = dict.fromkeys(("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR"), cold)
        subprocess.run(command, env=os.environ | caches, stdout=sys.stderr, check=True)
        return tuple(json.loads(Path(cold, "cost.json").read_text()))


def main() -> int:
    costs = {model: cost_of(model) for model in ENGINES}
    print(f"On {len(os.sched_getaffinity(0))} {platform.machine()} cores, with cold caches.\n")
    print("| engine | time after imports | peak resident |\n| --- | --- | --- |")
    for model, (seconds, resident) in costs.items():
        arguments, target = ENGINES[model]
        print(
            f"| {model}, {'eager' if arguments else 'with graphs'} "
            f"| {seconds:.0f} s (target {target}) "
            f"| {resident / GiB:.2f} GiB (target {RESIDENT_TARGET / GiB}) |"
        )
    return int(any(s > ENGINES[m][1] or r > RESIDENT_TARGET for m, (s, r) in costs.items()))


if __name__ == "__main__":
    sys.exit(main())
