import dataclasses
import os
import subprocess
import sys
import textwrap

import pytest

from pytest_memprofile._devices.spec import parse_device


@pytest.fixture
def device_environment(tmp_path):
    def environment(device, **options):
        spec = parse_device(device, **options)
        return dataclasses.replace(spec, ledger=str(tmp_path / "ledger")).environment()

    return environment


@pytest.fixture
def run_python(device_environment, tmp_path):
    """Runs source in a process of its own, since the stand-in changes torch for good."""

    def run(source, device="virtual:910b3:1GiB", **variables):
        result = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(source)],
            env={**os.environ, **device_environment(device), **variables},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
