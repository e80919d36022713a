"""Runs a function as the one test of a real pytest run, in this process."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import pytest

GATED = (
    *("-p", "pytest_memprofile.plugin", "--memprofile", "--memprofile-device=virtual:4GiB"),
    *("-o", "memprofile_missing_baseline=warn"),
)


def run_as_test(body: Callable[[pytest.FixtureRequest], None], *flags: str) -> None:
    class Plugin:
        @pytest.fixture
        def body(self) -> object:
            return body

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pytest.ini").touch()
        Path(folder, "test_it.py").write_text("def test_it(body, request): body(request)")
        quiet = ["-qq", "-p", "no:cacheprovider"]
        if status := pytest.main([folder, *quiet, *flags], [Plugin()]):
            raise RuntimeError(f"the benchmark's test failed with status {status}")
