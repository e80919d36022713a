"""What a gated engine costs on the virtual NPU. Exits with 1 if a target is missed.

python -m benchmarks.ascend_cost, in the environment of `make test-ascend-newest`
"""

import importlib
import json
import multiprocessing
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pytest

from benchmarks.speed.rows import on_against_off
from pytest_memprofile._data.messages import PROBE_VARIABLE
from pytest_memprofile._data.sizes import GiB
from tests import full_size

RESIDENT_TARGET, PROBE_TARGET = 1.5 * GiB, 1.05
ON_ONE_CARD = {"gpu_memory_utilization": 0.99, "max_model_len": 8192}
ENGINES = {  # arguments, and the target in seconds
    "Qwen/Qwen3-30B-A3B": ({"enforce_eager": True, **ON_ONE_CARD}, 20),
    "Qwen/Qwen3-0.6B": ({}, 60),
}


@pytest.mark.parametrize("model", ENGINES)
def test_start(memprofile, model):
    """Run by `main`, in a pytest of its own for each model."""
    _import_engine()
    began = time.perf_counter()
    memprofile.vllm(full_size.folder_of(model), **ENGINES[model][0])
    cost = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path(os.environ["VLLM_CACHE_ROOT"], "result.json").write_text(json.dumps(cost))


def test_probe(memprofile):
    """Places are part of the probe, so this is the most that they cost."""
    from vllm import LLM

    def start(probed, seconds):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        if not probed:
            os.environ[PROBE_VARIABLE] = ""
        began = time.perf_counter()
        LLM(full_size.folder_of("Qwen/Qwen3-0.6B"))
        seconds.value = time.perf_counter() - began
        os._exit(0)

    def in_a_fork(probed):
        seconds = multiprocessing.Value("d")
        child = multiprocessing.get_context("fork").Process(target=start, args=(probed, seconds))
        child.start()
        child.join()
        return seconds.value

    _import_engine()
    ratio = on_against_off(in_a_fork, pairs=3)
    Path(os.environ["VLLM_CACHE_ROOT"], "result.json").write_text(json.dumps(ratio))


def _import_engine() -> None:
    importlib.import_module("vllm.entrypoints.llm")
    importlib.import_module("vllm.plugins").load_general_plugins()
    importlib.import_module("vllm_ascend.worker.worker")


def result_of(test: str, cache: str) -> Any:
    flags = [
        "--memprofile-report-only",
        "--memprofile-dry-run",
        "--memprofile-device=virtual:910b3",
    ]
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::{test}", *flags]
    caches = dict.fromkeys(("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR"), cache)
    subprocess.run(command, env=os.environ | caches, stdout=sys.stderr, check=True)
    return json.loads(Path(cache, "result.json").read_text())


def main() -> int:
    with tempfile.TemporaryDirectory() as cache:
        costs = {model: result_of(f"test_start[{model}]", cache) for model in ENGINES}
        probe = result_of("test_probe", cache)
    print(f"On {len(os.sched_getaffinity(0))} {platform.machine()} cores, with cold caches.\n")
    print("| engine | time after imports | peak resident |\n| --- | --- | --- |")
    for model, (seconds, resident) in costs.items():
        arguments, target = ENGINES[model]
        print(
            f"| {model}, {'eager' if arguments else 'with graphs'} "
            f"| {seconds:.0f} s (target {target}) "
            f"| {resident / GiB:.2f} GiB (target {RESIDENT_TARGET / GiB}) |"
        )
    print(f"\nOn a warm cache, probe on against off: {probe:.2f}× (target {PROBE_TARGET}×)")
    too_costly = any(s > ENGINES[m][1] or r > RESIDENT_TARGET for m, (s, r) in costs.items())
    return int(too_costly or probe > PROBE_TARGET)


if __name__ == "__main__":
    sys.exit(main())
