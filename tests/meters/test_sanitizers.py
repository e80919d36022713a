import os
import platform
import subprocess
from pathlib import Path

import pytest
import torch

from pytest_memprofile._meters.native.build import compile_command


@pytest.mark.slow
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_native_meter_is_clean(sanitizers, tmp_path):
    source, program = Path(__file__).with_name("sanitizer_driver.cpp"), tmp_path / "driver"
    libraries = Path(torch.__file__).parent / "lib"
    flags = "-O1", "-g", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"
    subprocess.run(compile_command(source, program, *flags, f"-Wl,-rpath,{libraries}"), check=True)
    # Older sanitizers cannot place their shadow memory under newer kernels' address randomisation.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    allowed = subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode == 0
    result = subprocess.run(
        [*(fixed_addresses if allowed else ()), program, tmp_path / "ledger"],
        env={**os.environ, "TSAN_OPTIONS": "halt_on_error=1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stdout) == (0, "left 0, child 0, filled up\n"), result.stderr
