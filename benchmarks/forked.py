"""Runs several estimates for the price of one import of vLLM: each in a fork of one process."""

import dataclasses
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgspec

from pytest_memprofile._engines.vllm.estimate.answer import Estimate, Question
from pytest_memprofile._engines.vllm.estimate.engine import estimate, import_engine
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._startup import enter_device


@dataclasses.dataclass(frozen=True)
class Outcome:
    estimate: Estimate | None
    error: str | None
    seconds: float  # after imports
    resident_bytes: int  # at its peak, of the engine and of the process with the imports


def ask(
    questions: Sequence[Question], python: str = sys.executable, **environment: str
) -> list[Outcome]:
    """The questions must all name one preset: vLLM is imported for the first one's."""
    with tempfile.TemporaryDirectory() as folder:
        answers = Path(folder, "answers.json")
        subprocess.run(
            [python, __file__, answers],
            input=msgspec.json.encode(questions),
            stdout=sys.stderr,
            env={"VLLM_LOGGING_LEVEL": "ERROR", "TQDM_DISABLE": "1", **os.environ, **environment},
            check=True,
        )
        return msgspec.json.decode(answers.read_bytes(), type=list[Outcome])


def _in_fork(question: Question) -> Outcome:
    imported = _peak_resident_bytes(resource.RUSAGE_SELF)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        outcome = pool.submit(_answer, question, imported).result()
    print(f"{outcome.seconds:.0f} s:", *question.command, file=sys.stderr, flush=True)
    return outcome


def _answer(question: Question, imported: int) -> Outcome:
    # A fork starts without its parent's mapped libraries counted, so add what it gains to those.
    start, inherited = time.perf_counter(), _peak_resident_bytes(resource.RUSAGE_SELF)
    answer, problem = None, None
    try:
        answer = estimate(question, enter_device, verbose=True)
    except MemprofileError as error:
        problem = str(error)
    gained = max(_peak_resident_bytes(resource.RUSAGE_CHILDREN) - inherited, 0)
    return Outcome(answer, problem, time.perf_counter() - start, imported + gained)


def _peak_resident_bytes(who: int) -> int:
    return resource.getrusage(who).ru_maxrss * 1024


if __name__ == "__main__":
    path = Path(sys.argv[1])
    asked = msgspec.json.decode(sys.stdin.buffer.read(), type=list[Question])
    import_engine(asked[0].device, path.parent, enter_device)
    path.write_bytes(msgspec.json.encode([_in_fork(question) for question in asked]))
