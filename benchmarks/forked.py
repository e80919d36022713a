"""Runs several estimates for the price of one import of vLLM: each in a fork of one process."""

import dataclasses
import importlib
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgspec

from pytest_memprofile._devices.detect import with_driver
from pytest_memprofile._engines.vllm.estimate.answer import Estimate, Question
from pytest_memprofile._engines.vllm.estimate.engine import estimate
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._startup import enter_device

_IMPORTS = ("vllm.engine.arg_utils", "vllm.v1.engine.core", "vllm.v1.worker.gpu_worker")


@dataclasses.dataclass(frozen=True)
class Outcome:
    estimate: Estimate | None
    error: str | None
    seconds: float  # after imports
    resident_bytes: int  # at its peak, imports included


def ask(
    questions: Sequence[Question], python: str = sys.executable, **environment: str
) -> list[Outcome]:
    """The questions must all lead to one vLLM platform: the first one's is imported."""
    with tempfile.TemporaryDirectory() as folder:
        answers = Path(folder, "answers.json")
        subprocess.run(
            [python, __file__, answers],
            input=msgspec.json.encode(questions),
            stdout=sys.stderr,
            env={"VLLM_LOGGING_LEVEL": "ERROR", **os.environ, **environment},
            check=True,
        )
        return msgspec.json.decode(answers.read_bytes(), type=list[Outcome])


def _answer_each(questions: Sequence[Question], ledger: str) -> Iterator[Outcome]:
    spec = dataclasses.replace(questions[0].device, dry_run=True, ledger=ledger)
    enter_device(with_driver(spec))
    for module in _IMPORTS:
        importlib.import_module(module)
    imported = _peak_resident_bytes()
    for question in questions:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            yield pool.submit(_answer, question, imported).result()


def _answer(question: Question, imported: int) -> Outcome:
    # A fork starts without its parent's mapped libraries counted, so add what it gains to those.
    start, inherited = time.perf_counter(), _peak_resident_bytes()
    answer, problem = None, None
    try:
        answer = estimate(question, enter_device)
    except MemprofileError as error:
        problem = str(error)
        if error.__cause__:
            traceback.print_exception(error.__cause__)
    resident = imported + _peak_resident_bytes() - inherited
    return Outcome(answer, problem, time.perf_counter() - start, resident)


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


if __name__ == "__main__":
    path = Path(sys.argv[1])
    asked = msgspec.json.decode(sys.stdin.buffer.read(), type=list[Question])
    path.write_bytes(msgspec.json.encode(list(_answer_each(asked, str(path.with_name("ledger"))))))
