"""What the hardware meters cost, on the stand-in drivers. Their kernels take no time at all."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.rows import Row

ROOT = Path(__file__).parents[2]
ASCEND_PYTHON = ROOT / ".venv-ascend-newest/bin/python"  # `make bench` builds it
RESULT_VARIABLE = "BENCHMARK_RESULT"

_GATED = "--memprofile-report-only", "-o", "memprofile_missing_baseline=warn"
_CUDA = sys.executable, "--memprofile-device=virtual:cuda:16GiB"
_ASCEND = (
    ASCEND_PYTHON,
    "--memprofile-device=virtual:910b3",
    "--memprofile-dry-run",
    "--memprofile-no-limits",
)
_CASES = (
    ("GPT-2's first 100 passes, CUDA driver", "test_gpt2[first]", _CUDA, 1.08),
    ("GPT-2's next 100 passes, CUDA driver", "test_gpt2[later]", _CUDA, 1.08),
    ("GPT-2's first 100 passes, Ascend driver", "test_gpt2[first]", _ASCEND, 1.08),
    ("GPT-2's next 100 passes, Ascend driver", "test_gpt2[later]", _ASCEND, 1.08),
    ("a decode step of a stand-in for vLLM's worker, CUDA driver", "test_worker", _CUDA, 1.02),
    ("a decode step of vllm-ascend, eager", "test_vllm[eager]", _ASCEND, 1.02),
    ("a decode step of vllm-ascend, with graphs", "test_vllm[graphs]", _ASCEND, 1.02),
)


def measure() -> Iterator[Row]:
    for what, test, (python, *flags), target in _CASES:
        case = f"{ROOT}/benchmarks/speed/on_driver.py::{test}"
        yield Row(what, result_of(python, case, *flags), at_most=target)


def result_of(python: object, test: str, *flags: str, **environment: str) -> list[float]:
    """Runs a test in a pytest of its own, since a driver must be loaded before torch."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        subprocess.run(
            [str(python), "-m", "pytest", "-qq", test, *_GATED, *flags],
            env=os.environ | environment | {RESULT_VARIABLE: str(result)},
            stdout=sys.stderr,
            check=True,
        )
        return json.loads(result.read_bytes())


def write_result(numbers: list[float]) -> None:
    Path(os.environ[RESULT_VARIABLE]).write_text(json.dumps(numbers))
