"""What a gated engine costs on the virtual NPU. Exits with 1 if a target is missed.

python -m benchmarks.ascend_cost, in the environment of `make test-ascend-newest`
"""

import importlib
import multiprocessing
import os
import platform
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks.speed.drivers import result_of, write_result
from benchmarks.speed.rows import HEADING, Row, exit_status
from pytest_memprofile._data.sizes import GiB
from tests import full_size

RESIDENT_TARGET, PLACES_TARGET, PAIRS = 1.5 * GiB, 1.05, 4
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
    seconds = time.perf_counter() - began
    write_result([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024])


def test_places(memprofile):
    """Both starts share one core, so that a change in the machine's speed falls on both alike."""

    def ratio():
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as forks:
            with_places, without = forks.map(_start_up, (True, False))
        return with_places / without

    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0"  # each fork sees one card, and keeps this count
    _import_engine()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    write_result([ratio() for _ in range(PAIRS)])


def _start_up(with_places: bool) -> float:
    from vllm import LLM

    from pytest_memprofile._probe.tracing import Tracing  # imports torch, which needs the driver

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = str(int(with_places))
    if not with_places:
        Tracing.want = lambda *_: None  # no allocation then has a line, and so none has a place
    began = time.process_time()
    LLM(full_size.folder_of("Qwen/Qwen3-0.6B"))
    return time.process_time() - began


def _import_engine() -> None:
    importlib.import_module("vllm.entrypoints.llm")
    importlib.import_module("vllm.plugins").load_general_plugins()
    importlib.import_module("vllm_ascend.worker.worker")


def main() -> int:
    def run(test: str) -> list[float]:
        flags = (
            "--memprofile-dry-run",
            "--memprofile-no-limits",
            "--memprofile-device=virtual:910b3x2",
        )
        caches = dict.fromkeys(("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR"), cache)
        return result_of(sys.executable, f"{__file__}::{test}", *flags, **caches)

    with tempfile.TemporaryDirectory() as cache:
        costs = {model: run(f"test_start[{model}]") for model in ENGINES}
        what = "a start with graphs on a warm cache, with places against without"
        places = Row(what, run("test_places"), at_most=PLACES_TARGET)
    print(f"On {len(os.sched_getaffinity(0))} {platform.machine()} cores, with cold caches.\n")
    print("| engine | time after imports | peak resident |\n| --- | --- | --- |")
    for model, (seconds, resident) in costs.items():
        arguments, target = ENGINES[model]
        print(
            f"| {model}, {'eager' if arguments else 'with graphs'} "
            f"| {seconds:.0f} s (target {target}) "
            f"| {resident / GiB:.2f} GiB (target {RESIDENT_TARGET / GiB}) |"
        )
    print("", HEADING, places, sep="\n")
    too_costly = any(s > ENGINES[m][1] or r > RESIDENT_TARGET for m, (s, r) in costs.items())
    return int(too_costly or exit_status([places]))


if __name__ == "__main__":
    sys.exit(main())
