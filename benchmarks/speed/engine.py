"""Real vLLM on the virtual device with the probe on and off, and what a second start saves."""

import gc
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks.speed.inside_pytest import GATED, run_as_test
from benchmarks.speed.rows import Row, paired_ratio
from pytest_memprofile._data.messages import HUB_VARIABLE
from pytest_memprofile._environment import changed_environment

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SETTINGS = {"gpu_memory_utilization": 0.4, "max_model_len": 256, "max_num_batched_tokens": 256}
_SETTINGS |= {"max_num_seqs": 4}
_PAIRS = 8
_ANSWERS = 4  # from each engine


def measure() -> list[Row]:
    rows: list[Row] = []
    run_as_test(lambda request: rows.extend(_gated(request.getfixturevalue("memprofile"))), *GATED)
    return rows


def _gated(memprofile: Any) -> Iterator[Row]:
    snapshot_download(_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    os.environ["HF_HUB_OFFLINE"] = "1"  # the network's speed is not under test
    cold, *later = (_separate_start(memprofile) for _ in range(4))
    second = statistics.median(later)
    yield Row("a second separate vLLM start against a cold one", second / cold, at_most=0.25)
    _life(probed=True)  # imports, which would hide the probe's share
    lives: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
    for pair in range(_PAIRS):
        for probed in (True, False)[:: -1 if pair % 2 else 1]:
            lives[probed].append(_life(probed=probed))
    for column, what in enumerate(("start-up after imports", "generation")):
        on, off = ([life[column] for life in lives[probed]] for probed in (True, False))
        yield Row(f"vLLM's {what}, probe on against off", paired_ratio(on, off), at_most=1.03)


def _separate_start(memprofile: Any) -> float:
    began = time.perf_counter()
    with memprofile.vllm(_MODEL, process="separate", **_SETTINGS):
        return time.perf_counter() - began


def _life(*, probed: bool) -> tuple[float, float]:
    """The seconds that an engine takes to start, and to generate."""
    from vllm import LLM, SamplingParams

    gc.collect()
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **({} if probed else {HUB_VARIABLE: ""})}
    with changed_environment(variables):
        began = time.perf_counter()
        llm = LLM(_MODEL, **_SETTINGS)
        started = time.perf_counter()
    sampling = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    for number in range(_ANSWERS):
        llm.generate(f"Story {number}:", sampling, use_tqdm=False)
    generated = time.perf_counter()
    llm.llm_engine.engine_core.shutdown()
    return started - began, generated - started
