import json
from pathlib import Path

import pytest

from pytest_memprofile._baselines import BaselineStore
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._reports import read_report
from tests.reports.samples import NPU, encoder, engine, record

A, B = record("t.py::test_a"), record("t.py::test_b")


def test_joins_files_and_folders_in_any_order(command, save):
    on_npu = record(A.id, encoder(device=NPU))
    one = save("one.json", B, on_npu, problems=("a worker crashed",))
    save("shards/deep/", A, B, report_only=True)

    assert command("merge", one, "shards", "-o", "merged.json").status == 0
    merged = read_report("merged.json")
    assert merged.tests == (on_npu, A, B)
    assert (merged.problems, merged.report_only) == (("a worker crashed",), False)
    assert command("merge", "shards", one).out == Path("merged.json").read_text("utf-8")


def test_an_earlier_output_in_the_folder_is_not_an_input(command, save):
    save("shards/merged.json", A)
    save("shards/", B)
    command("merge", "shards", "-o", "shards/merged.json")
    assert read_report("shards/merged.json").tests == (B,)


def test_records_another_devices_baselines_from_a_failed_run(command, save):
    new = record("tests/test_x.py::test_a", encoder(device=NPU), against=[])
    result = command("merge", save("npu.json", new), "--update-baselines")

    assert result.status == 0
    assert result.out.splitlines() == [
        "added tests/test_x.py::test_a, vit on Ascend910B3 64 GiB (real device)",
        "1 baseline changed in baselines",
    ]
    assert BaselineStore(Path("baselines")).lookup(new.id, new.instances)


def test_says_what_it_would_not_record(command, save):
    over = record("t.py::test_over", engine(excess=200 * MiB))
    broken = record("t.py::test_broken", outcome="failed", body_passed=False)
    result = command(
        "merge", save("r.json", A, over, broken), "--update-baselines", "--baselines=b"
    )

    assert result.status == 1
    assert "not recorded t.py::test_over: no baseline can fix fraction" in result.out
    assert "not recorded t.py::test_broken: the test itself failed" in result.out
    assert list(json.loads(Path("b/t.json").read_text())["tests"]) == ["test_a"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["missing.json"], "cannot read missing.json: No such file"),
        (["empty"], "empty holds no .json report"),
        (["artifact.zip"], "artifact.zip is not valid JSON"),
        (["nothing.json", "--update-baselines"], "no measured test"),
        (["nothing.json", "--baselines", "b"], "add --update-baselines"),
        (["outside.json", "--update-baselines"], "not a path under pytest's root"),
    ],
)
def test_bad_input(command, save, arguments, reason):
    Path("empty").mkdir()
    Path("artifact.zip").write_bytes(b"PK\x03\x04\xff")
    save("nothing.json")
    save("outside.json", record("../t.py::test_a"))

    result = command("merge", *arguments)
    assert (result.status, result.out) == (2, "")
    assert reason in result.err
