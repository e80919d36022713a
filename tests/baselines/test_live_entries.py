"""Entries that another device, or another root, still uses are never replaced or pruned."""

import pytest

from pytest_memprofile._baselines import BaselineStore
from pytest_memprofile._devices.spec import parse_device
from pytest_memprofile._errors import MemprofileError
from tests.baselines.files import snapshot
from tests.project import Project
from tests.reports.samples import NPU, encoder, record

HERE = encoder().device
ONE, TWO = "tests/test_x.py::test_a[1]", "tests/test_x.py::test_a[2]"
ONLY_ONE = {"tests/test_x.py": [ONE]}


@pytest.fixture
def store(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_x.py").touch()
    return BaselineStore(tmp_path / "baselines", tmp_path)


def test_a_case_that_is_not_collected_is_stale_on_this_device_only(store):
    on_npu = record(ONE, encoder(device=NPU))
    store.update([record(ONE), on_npu, record(TWO, encoder(device=NPU))])
    assert store.stale([record(ONE)], ONLY_ONE, device=HERE) == []
    assert store.stale([], ONLY_ONE) == []
    assert [entry.key.test for entry in store.stale([on_npu], ONLY_ONE)] == ["test_a[2]"]


def test_a_case_that_needs_more_cards_is_kept_while_its_function_exists(store):
    store.update([record(ONE), record(TWO, encoder(), encoder(rank=1))])
    assert store.stale([], ONLY_ONE, device=HERE, cards=1) == []
    assert len(store.stale([], ONLY_ONE, device=HERE, cards=2)) == 2
    assert len(store.stale([], {"tests/test_x.py": []}, device=HERE, cards=1)) == 3


def test_a_root_that_fits_no_file_is_refused(store, tmp_path):
    store.update([record(ONE)])
    (store.folder / "test_x.json").write_text('{"another": "tool"}')
    with pytest.raises(MemprofileError, match=r"such as tests/test_x\.py.*--rootdir"):
        BaselineStore(store.folder, tmp_path / "tests").stale([], {}, device=HERE)
    assert store.stale([], {}, device=HERE) == []


def test_files_from_two_roots_are_not_stale_under_either(store, tmp_path):
    store.update([record(ONE), record("test_x.py::test_a"), record("test_gone.py::test_a")])
    below = BaselineStore(store.folder, tmp_path / "tests")
    assert [entry.module for entry in below.stale([], {}, device=HERE)] == ["test_gone.py"]


SUITE = """
    import os, pytest, torch

    @pytest.mark.parametrize("cards", range(1, int(os.environ.get("CARDS", 1)) + 1))
    def test_model(memprofile, cards):
        memprofile.start(torch.nn.Linear, 1024, 1024 // cards)
"""


@pytest.mark.long
def test_pruning_from_another_device_or_folder_loses_nothing(project):
    project.write("tests/test_it.py", SUITE)
    assert project.update(device="virtual:1GiBx2", env={"CARDS": "2"}).status == 0
    assert project.gate("--memprofile-prune").status == 0
    before = snapshot(project.path / "baselines")
    assert b"test_model[2]" in before["tests/test_it.json"]

    below = Project(project.path / "tests")
    for folder in (project.path, below.path):
        (folder / "pytest.ini").unlink()
    run = below.gate("--memprofile-prune", "--memprofile-baselines=../baselines")
    assert run.status == 1
    assert "no baseline was changed" in run.output
    assert snapshot(project.path / "baselines") == before


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("virtual:910b3", "Ascend910B3 60.96 GiB"),
        ("virtual:4GiB", "generic 4 GiB"),
        ("virtual:cuda", "generic CUDA 4 GiB"),
        ("virtual:h100", "NVIDIA H100 80GB HBM3 79.19 GiB"),
    ],
)
def test_each_kind_of_virtual_device_has_its_own_key(text, label):
    assert parse_device(text).virtual_device().label == f"{label} (virtual device)"
