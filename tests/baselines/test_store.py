import json
from dataclasses import replace

import pytest

from pytest_memprofile._baselines import BaselineStore, store
from pytest_memprofile._data.figures import figures_of
from pytest_memprofile._data.sizes import KiB, MiB
from pytest_memprofile._errors import MemprofileError
from tests.baselines.files import snapshot
from tests.reports.samples import HOSTILE_NAMES, NPU, encoder, engine, record, regression

TEST = "tests/test_x.py::test_a"
HERE = encoder().device


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "baselines"


def test_a_module_has_one_readable_file(folder):
    lines = BaselineStore(folder).update([record(TEST, encoder(weights=1536 * KiB))])

    assert lines == [f"added {TEST}, vit on virtual 4 GiB (virtual device)"]
    assert list(snapshot(folder)) == ["tests/test_x.json"]
    figures = {
        "weights_bytes": "1.5 MiB",
        "requests_peak_bytes": "3.5 MiB",
        "growth_bytes_per_layer": {"requests": {"blocks": "0 B"}},
        "context": {"torch": "2.13.0"},
    }
    assert json.loads((folder / "tests/test_x.json").read_text()) == {
        "format": 3,
        "tests": {"test_a": {"virtual 4 GiB (virtual device)": {"vit": figures}}},
    }


def test_an_entry_belongs_to_a_test_a_device_an_instance_and_a_rank(folder):
    baselines, stored = BaselineStore(folder), encoder(rank=1)
    assert baselines.lookup(TEST, [stored]) == {}
    baselines.update([record(TEST, stored)])

    assert baselines.lookup(TEST, [stored]) == {"vit (rank 1)": figures_of(stored)}
    assert baselines.lookup(f"{TEST}[1]", [stored]) == {}
    others = [encoder(), encoder("other", rank=1), encoder(rank=1, device=NPU)]
    assert baselines.lookup(TEST, others) == {}


def test_an_update_keeps_other_tests_and_devices(folder):
    on_npu, other = record(TEST, encoder(device=NPU)), record("tests/test_x.py::test_b")
    BaselineStore(folder).update([on_npu, other, record(TEST)])

    lines = BaselineStore(folder).update([record(TEST, encoder(weights=16 * MiB))])

    assert lines == [
        f"changed {TEST}, vit on virtual 4 GiB (virtual device): "
        "weights 8 MiB → 16 MiB (+8 MiB), requests_peak 10 MiB → 18 MiB (+8 MiB)"
    ]
    for kept in (on_npu, other):
        assert BaselineStore(folder).lookup(kept.id, kept.instances) == kept.baselines


def test_noise_does_not_rewrite_a_file(folder):
    BaselineStore(folder).update([record(TEST)])
    file = folder / "tests/test_x.json"
    saved_on_windows = file.read_bytes().replace(b"\n", b"\r\n")
    file.write_bytes(saved_on_windows)

    assert BaselineStore(folder).update([record(TEST, encoder(weights=8 * MiB + 512))]) == []
    assert file.read_bytes() == saved_on_windows


def test_a_rewritten_file_keeps_its_permissions(folder):
    BaselineStore(folder).update([record(TEST)])
    file = folder / "tests/test_x.json"
    file.chmod(0o664)
    assert BaselineStore(folder).update([record(TEST, engine())])
    assert file.stat().st_mode & 0o777 == 0o664


@pytest.mark.parametrize(
    "test",
    [record(TEST), record(TEST, against=[]), regression(TEST), regression(TEST, outcome="passed")],
    ids=["passed", "had no baseline", "passed its baseline", "report only"],
)
def test_what_a_baseline_can_fix_is_recorded(folder, test):
    BaselineStore(folder).update([test])
    assert BaselineStore(folder).lookup(TEST, test.instances)


@pytest.mark.parametrize(
    "test",
    [
        *(record(TEST, outcome=outcome) for outcome in ("skipped", "xfailed", "xpassed", "error")),
        record(TEST, outcome="failed"),
        regression(TEST, outcome="xfailed"),
        regression(TEST, body_passed=False),
        record(TEST, engine(excess=200 * MiB), against=[]),
        record(TEST, engine(excess=200 * MiB), outcome="passed"),
        record(TEST, encoder(errors=("the meter stopped",)), outcome="passed"),
    ],
)
def test_anything_else_is_not(folder, test):
    assert BaselineStore(folder).update([test]) == []
    assert not folder.exists()


def test_of_two_runs_of_a_test_the_higher_is_kept(tmp_path):
    low, high = record(TEST), record(TEST, encoder(weights=32 * MiB))
    for name, runs in {"a": [low, high], "b": [high, low]}.items():
        BaselineStore(tmp_path / name).update(runs)
        assert BaselineStore(tmp_path / name).lookup(TEST, low.instances) == high.baselines


def test_a_file_is_read_once_however_many_tests_it_holds(folder, monkeypatch):
    records = [record(f"{TEST}[{i}]") for i in range(50)]
    BaselineStore(folder).update(records)
    reads, read = [], store.read_entries
    monkeypatch.setattr(store, "read_entries", lambda file: reads.append(file) or read(file))

    baselines = BaselineStore(folder)
    assert all(baselines.lookup(test.id, test.instances) for test in records)
    assert len(reads) == 1


@pytest.mark.parametrize(
    "module", ["../outside.py", "a/../../outside.py", "{tmp}/outside.py", "", "a\0b.py", "./a.py"]
)
def test_an_id_cannot_write_outside_the_folder(tmp_path, folder, module):
    test = record(f"{module.format(tmp=tmp_path)}::test_a")
    with pytest.raises(MemprofileError, match="not a path under pytest's root"):
        BaselineStore(folder).update([record(TEST), test])
    assert snapshot(tmp_path) == {}
    assert BaselineStore(folder).lookup(test.id, test.instances) == {}


def test_nor_can_a_link(tmp_path, folder):
    (tmp_path / "outside").mkdir()
    folder.mkdir()
    (folder / "tests").symlink_to(tmp_path / "outside")
    with pytest.raises(MemprofileError, match="through a link"):
        BaselineStore(folder).update([record(TEST)])
    assert snapshot(tmp_path) == {}


def test_the_folder_itself_may_be_a_link(tmp_path, folder):
    (tmp_path / "shared").mkdir()
    folder.symlink_to(tmp_path / "shared")
    BaselineStore(folder).update([record(TEST)])
    assert list(snapshot(tmp_path / "shared")) == ["tests/test_x.json"]


def test_paths_with_spaces_and_chinese(tmp_path):
    folder, test = tmp_path / "我的 基线", record("my tests/test_视觉.py::test_编码器")
    BaselineStore(folder).update([test])
    assert "test_编码器".encode() in snapshot(folder)["my tests/test_视觉.json"]
    assert BaselineStore(folder).lookup(test.id, test.instances) == test.baselines


@pytest.mark.parametrize("name", HOSTILE_NAMES, ids=ascii)
def test_any_name_is_stored_exactly_and_printed_on_one_line(folder, name):
    test = record(f"{TEST}[{name}]", encoder(name))
    [line] = BaselineStore(folder).update([test])
    assert line.isprintable()
    assert "##[" not in line
    assert BaselineStore(folder).lookup(test.id, test.instances) == test.baselines


class TestStale:
    OTHER = "tests/test_x.py::test_b"

    @pytest.fixture
    def baselines(self, tmp_path, folder):
        (tmp_path / "tests").mkdir()
        (tmp_path / "tests/test_x.py").touch()
        baselines = BaselineStore(folder, tmp_path)
        both, on_npu = record(TEST, encoder(), engine()), record(TEST, encoder("old", device=NPU))
        baselines.update([both, on_npu, record(self.OTHER)])
        return baselines

    def test_tests_that_did_not_run_are_not_stale(self, baselines):
        assert baselines.stale([], {}) == []
        assert baselines.stale([], {"tests/test_x.py": [TEST, self.OTHER]}, device=HERE) == []

    @pytest.mark.parametrize("outcome", ["failed", "skipped", "xfailed", "error"])
    def test_a_test_that_stopped_early_proves_nothing(self, baselines, outcome):
        assert baselines.stale([record(TEST, encoder(), outcome=outcome)], {}) == []

    def test_a_removed_test(self, baselines):
        [entry] = baselines.stale([], {"tests/test_x.py": [TEST]}, device=HERE)
        assert str(entry) == (
            f"{self.OTHER}, vit on virtual 4 GiB (virtual device): "
            "the module no longer has this test"
        )

    def test_a_removed_instance_is_stale_on_its_own_device_only(self, baselines):
        [entry] = baselines.stale([record(TEST, encoder())], {})
        assert entry.key.instance == "llm"

        baselines.prune([entry])
        assert baselines.lookup(TEST, [encoder(), engine()]).keys() == {"vit"}
        assert baselines.lookup(TEST, [encoder("old", device=NPU)])

    def test_a_removed_module_takes_its_file_and_its_folder_along(self, baselines, tmp_path):
        (tmp_path / "test_y.py").touch()
        baselines.update([record("test_y.py::test_a")])
        (tmp_path / "tests/test_x.py").unlink()
        assert BaselineStore(baselines.folder).stale([], {}, device=HERE) == []

        for device, count in ((HERE, 3), (NPU.label, 1)):
            stale = baselines.stale([], {}, device=device)
            assert [entry.reason for entry in stale] == ["the module no longer exists"] * count
            baselines.prune(stale)
        assert [path.name for path in baselines.folder.iterdir()] == ["test_y.json"]

    def test_a_module_that_is_not_python(self, baselines, tmp_path):
        (tmp_path / "README.md").touch()
        baselines.update([replace(record(), id="README.md::block 1")])
        assert baselines.stale([], {}, device=HERE) == []
        assert len(baselines.stale([], {"README.md": []}, device=HERE)) == 1

    def test_another_tools_file_is_left_alone(self, baselines):
        (baselines.folder / "accuracy.json").write_text('{"gsm8k": 0.8}')
        assert baselines.stale([], {}) == []
