"""What the plugin costs a pytest run that has no use for it."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.speed.inside_pytest import GATED
from benchmarks.speed.rows import Row

_TESTS = 5000
_EMPTY_TESTS = "import pytest\n@pytest.mark.parametrize('n', range({}))\ndef test_it(n): pass"


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pytest.ini").touch()
        (folder / "test_one.py").write_text(_EMPTY_TESTS.format(1))
        (folder / "test_many.py").write_text(_EMPTY_TESTS.format(_TESTS))
        installed = _extra_ms(folder, "test_one.py", GATED[:2], pairs=60)
        yield Row("pytest's start, with the plugin off", installed, " ms", 10)
        start = Row(
            "pytest's start, with the gate on",
            _extra_ms(folder, "test_one.py", GATED, pairs=10),
            " ms",
        )
        yield start
        many = _extra_ms(folder, "test_many.py", GATED, pairs=7)
        each = [(extra - start.value) / _TESTS for extra in many]
        yield Row("a test that uses no torch, with the gate on", each, " ms", 0.2)


def _time_pytest(folder: Path, *arguments: str) -> float:
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments],
        cwd=folder,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": ""},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - began


def _extra_ms(folder: Path, module: str, flags: Sequence[str], *, pairs: int) -> list[float]:
    return [
        1000 * (_time_pytest(folder, module, *flags) - _time_pytest(folder, module))
        for _ in range(pairs)
    ]
