"""The real torch_npu on the stand-in driver, with no engine."""

import os
import re
import subprocess
import sys

import pytest

from pytest_memprofile._devices.presets import PRESETS
from pytest_memprofile._devices.spec import parse_device
from pytest_memprofile._simulation.ascend.chips import chip_of
from tests.project import ROOT, names_of_tests

SUITE = ROOT / "tests/ascend/on_npu/plain_torch.py"


@pytest.mark.ascend
@pytest.mark.parametrize("flags", [[], ["--memprofile-dry-run"]], ids=["computed", "dry run"])
def test_plain_torch_code(project, flags):
    run = project.gate(SUITE, "-m", "", "-v", *flags, device="virtual:910b3:2GiBx2")
    assert run.status == 0
    mode = "dry run" if flags else "virtual device"
    assert f"Ascend910B3 2 GiB ({mode})" in run.output
    assert [
        name for name in names_of_tests(SUITE.read_text()) if f"::{name}" not in run.output
    ] == []


@pytest.mark.ascend
@pytest.mark.parametrize(
    ("name", "said"),
    [("workspaces", "the catalogue has a workspace for"), ("between_processes", "7 passed")],
)
def test_a_suite_that_needs_a_dry_run(project, name, said):
    suite = project.write("test_it.py", SUITE.with_stem(name).read_text())
    run = project.update(suite, "--memprofile-dry-run", device="virtual:910b3:2GiB")
    assert run.status == 0
    assert said in run.output


@pytest.mark.ascend
@pytest.mark.parametrize(
    ("prepare", "opens_another"), [("pass", True), ("torch.npu.set_device(1)", False)]
)
def test_a_thread_with_no_context_opens_the_default_device(project, prepare, opens_another):
    source = f"""
        import ctypes, threading, torch, torch_npu

        def read_free_memory():
            {prepare}
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            read = ctypes.CDLL("libascendcl.so").aclrtGetMemInfo
            assert read(0, ctypes.byref(free), ctypes.byref(total)) == 0

        def test_it(memprofile):
            torch.npu.get_soc_version()  # as a worker does before it has chosen its device
            torch.npu.set_device(1)
            layer = memprofile.start(lambda: torch.nn.Linear(8, 8, device="npu"))
            layer(torch.ones(8, device="npu"))
            (thread := threading.Thread(target=read_free_memory)).start()
            thread.join()
            assert layer.profile.device_info.index == 1
            assert torch_npu._C._npu_hasPrimaryContext(0) is {opens_another}
    """
    project.write("test_it.py", source)
    expandable = {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"}
    assert project.update(device="virtual:910b3x2", env=expandable).status == 0


@pytest.mark.ascend
def test_a_refusal_that_a_thread_swallows_fails_the_test(project):
    source = """
        import ctypes, threading, torch

        def test_it():
            thread = threading.Thread(target=ctypes.CDLL("libascendcl.so").aclrtIpcMemSetImportPid)
            thread.start()
            thread.join()

        def test_the_next():
            assert torch.ones(1, device="npu").item() == 1
    """
    project.write("test_it.py", source)
    run = project.gate("-rA", device="virtual:910b3")
    assert (run.passed("test_it"), run.passed("test_the_next")) == (False, True)
    assert "no answer for the driver function aclrtIpcMemSetImportPid" in run.output


@pytest.mark.ascend
@pytest.mark.parametrize("preset", ["910b3", "a3", "950dt", "310p3"])
def test_doctor_proves_the_npu_meter(preset):
    command = [
        sys.executable,
        "-m",
        "pytest_memprofile._cli",
        "doctor",
        f"--device=virtual:{preset}",
    ]
    output = subprocess.check_output(command, text=True)
    assert f"{PRESETS[preset].model} " in output
    assert "(virtual device)" in output
    assert "npu-smi" in output
    assert "note" not in output


@pytest.mark.ascend
def test_doctor_saves_where_two_devices_differ(tmp_path):
    devices = "--device=virtual:a3", "--against=virtual:910b3", "--no-engine"
    command = [sys.executable, "-m", "pytest_memprofile._cli", "doctor", *devices]
    subprocess.run(command, cwd=tmp_path, check=True)
    saved = (tmp_path / "memprofile-doctor.txt").read_text()
    # Attention takes 3 MiB for each of four more cores.
    assert re.search(r"attention\], operator\n.*\n +activation .* -12 MiB", saved)
    assert "[swiglu], operator: the same" in saved
    assert "did not run" not in saved


@pytest.mark.ascend
def test_it_is_inert_without_the_gate():
    inherited = {k: v for k, v in os.environ.items() if k != "TORCH_DEVICE_BACKEND_AUTOLOAD"}
    source = "import sys; assert 'pytest_memprofile' not in sys.modules; import torch_npu"
    result = subprocess.run([sys.executable, "-c", source], env=inherited, capture_output=True)
    assert b"libhccl.so" in result.stderr


@pytest.mark.parametrize("preset", [name for name, p in PRESETS.items() if p.vendor == "ascend"])
def test_every_ascend_preset_is_a_known_chip(preset):
    spec = parse_device(f"virtual:{preset}")
    assert chip_of(spec).family in ("A2", "A3", "A5", "_310P")
