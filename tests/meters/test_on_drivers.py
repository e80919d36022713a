"""Runs the tests that need a vendor's allocator, each vendor's in one pytest on its stand-in."""

import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pytest_memprofile._devices.spec import parse_device
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._simulation import cuda
from pytest_memprofile._simulation.cuda.build import built_driver
from tests.meters.rigs import DRIVER
from tests.project import ROOT, names_of_tests

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(bool(DRIVER), reason="this pytest is already on a driver"),
]
needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="torch is not a CUDA build")

EVERY_VENDOR = ["test_contract.py", "test_accelerator.py", "test_outside_torch.py"]


def run_on(project, device, names):
    """Returns the names of the tests that did not pass."""
    files = [ROOT / "tests" / "meters" / name for name in names]
    run = project.gate("-rA", "--show-capture=no", *files, device=device)
    assert run.status == 0
    tests = [test for file in files for test in names_of_tests(file.read_text())]
    return {test for test in tests if not run.passed(test)}


@needs_cuda_build
def test_on_torchs_cuda_allocator(project):
    assert not run_on(project, "virtual:cuda:4GiBx2", [*EVERY_VENDOR, "test_cuda_driver.py"])


@pytest.mark.ascend
@pytest.mark.skipif(not importlib.util.find_spec("torch_npu"), reason="torch_npu is not installed")
def test_on_torch_npus_allocator(project):
    not_run = run_on(project, "virtual:910b3:2GiBx2", EVERY_VENDOR)
    text = "".join((ROOT / "tests" / "meters" / name).read_text() for name in EVERY_VENDOR)
    assert not_run == set(re.findall(r"^@only_on_cuda\n(?:@.*\n)*def (\w+)", text, re.MULTILINE))


def test_the_driver_is_refused_once_torch_has_been_imported():
    with pytest.raises(MemprofileError, match="torch was imported before"):
        cuda.environment(parse_device("virtual:cuda"))
    assert not re.search(r"/cuda-\w+/libcuda", Path("/proc/self/maps").read_text())


@pytest.mark.parametrize(
    ("built_for", "complaint"), [(None, "needs a CUDA build"), ("9.0", "wheels for CUDA 9")]
)
def test_the_driver_needs_a_cuda_build_and_its_headers(monkeypatch, tmp_path, built_for, complaint):
    (tmp_path / "version.py").write_text(f"cuda: Optional[str] = {built_for!r}\n")
    installed = {"torch": SimpleNamespace(origin=str(tmp_path / "__init__.py"))}
    monkeypatch.setattr(importlib.util, "find_spec", installed.get)
    with pytest.raises(MemprofileError, match=complaint):
        built_driver()
