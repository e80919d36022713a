"""Ten times the work against the time that it takes."""

import gc
import multiprocessing
import os
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks.speed.inside_pytest import GATED, run_as_test
from benchmarks.speed.rows import Row
from pytest_memprofile._baselines import BaselineStore
from pytest_memprofile._data.report import TestRecord
from pytest_memprofile._data.sizes import KiB

_MEASURED_TESTS = """
import pytest, torch
MODEL = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))

@pytest.mark.parametrize("n", range({}))
def test_it(memprofile, n):
    with memprofile.watch(MODEL), torch.no_grad():
        MODEL(torch.ones(8))
"""
_TESTS_PER_MODULE = 1000


def measure() -> list[Row]:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    rows = [_tenfold("measured tests", 10_000, _tests, pairs=3)]
    run_as_test(lambda request: rows.extend(_gated(request.getfixturevalue("memprofile"))), *GATED)
    return rows


def _gated(memprofile: Any) -> Iterator[Row]:
    yield _tenfold("layers", 1000, partial(_layers, memprofile), pairs=15)
    yield _tenfold("requests", 100_000, partial(_requests, memprofile), pairs=5)
    instance = memprofile.start(torch.nn.Identity)
    tracemalloc.start()
    held = []
    for count in (10_000, 90_000):
        for _ in range(count):
            instance(None)
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    growth = (held[1] - held[0]) / KiB
    yield Row("the probe's growth from 10,000 to 100,000 requests", [growth], " KiB", 16)
    yield _tenfold("baseline entries", 100_000, partial(_entries, instance.profile), pairs=3)


def _tenfold(what: str, most: int, seconds: Callable[[int], float], *, pairs: int) -> Row:
    ratios = [seconds(most) / seconds(most // 10) for _ in range(pairs)]
    return Row(f"{most:,} {what} against {most // 10:,}", ratios, at_most=11)


def _layers(memprofile: Any, count: int) -> float:
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(count)))
    began = time.perf_counter()
    with memprofile.watch(model), torch.no_grad():
        for _ in range(10):
            model(torch.ones(8))
    return time.perf_counter() - began


def _requests(memprofile: Any, count: int) -> float:
    instance, given = memprofile.start(torch.nn.Identity), torch.ones(8)
    began = time.perf_counter()
    for _ in range(count):
        instance(given)
    return time.perf_counter() - began


def _entries(profile: Any, count: int) -> float:
    """Record them, then look each one up."""
    records = [
        TestRecord(
            id=f"test_{number // _TESTS_PER_MODULE}.py::test_it[{number}]",
            outcome="passed",
            instances=(replace(profile, weights_bytes=number),),
        )
        for number in range(count)
    ]
    with tempfile.TemporaryDirectory() as folder:
        store = BaselineStore(Path(folder))
        began = time.perf_counter()
        store.update(records)
        assert all(store.lookup(record.id, record.instances) for record in records)
        return time.perf_counter() - began


def _tests(count: int) -> float:
    """A whole run that records them, in a fork of this process, which has imported torch."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pytest.ini").touch()
        (folder / "test_many.py").write_text(_MEASURED_TESTS.format(count))
        flags = ["-qq", *GATED, "--memprofile-update", f"--memprofile-json={folder}/report.json"]
        began = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            assert pool.submit(pytest.main, [name, *flags]).result() == 0
        return time.perf_counter() - began
