import json
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_memprofile._data.sizes import GiB, MiB
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._reports import read_report, render, write_report
from tests.reports.samples import (
    HOSTILE_NAMES,
    encoder,
    engine,
    hostile_report,
    record,
    regression,
    report,
)

# Written by the first release. Every later one must open it, so never change it.
FORMAT_1 = Path(__file__).with_name("format_1.json")
REPORT = report(regression(), record("tests/test_y.py::test_b", engine()), problems=("crashed",))


def test_json_has_the_documented_fields():
    document = json.loads(render(REPORT, "json"))
    test = document["tests"][0]
    [instance], verdict = test["instances"], test["verdicts"][0]

    assert (document["format"], test["outcome"]) == (3, "failed")
    assert test["id"] == "tests/test_x.py::test_grows"
    expected = {
        "name": "vit",
        "rank": 0,
        "pid": 4321,
        "device": "virtual 4 GiB (virtual device)",
        "budget_bytes": None,
        "peak_bytes": 18 * MiB,
        "weights_bytes": 8 * MiB,
        "activation_bytes": 10 * MiB,
        "kv_cache_bytes": None,
    }
    assert instance.items() >= expected.items()
    stack = {"path": "blocks", "phase": "requests", "layers": 8, "growth_bytes_per_layer": MiB}
    assert instance["stacks"][0].items() >= stack.items()
    assert verdict.items() >= {"check": "layer_growth", "instance": "vit", "status": "fail"}.items()
    assert verdict["message"].startswith("blocks keeps 1 MiB more")


@pytest.mark.parametrize("saved", [REPORT, *map(hostile_report, HOSTILE_NAMES)])
def test_json_reads_back_whole(tmp_path, saved):
    assert read_report(write_report(saved, "json", str(tmp_path / "report.json"))) == saved


def test_format_1_still_opens():
    grown, over = read_report(FORMAT_1).tests

    assert grown.instances[0].stacks[0].kept[0].holder == "Encoder.cache"
    assert grown.baselines["vit"].requests_peak_bytes == 10 * MiB
    assert [v.check for v in grown.verdicts if v.fails] == ["layer_growth", "peak"]
    assert over.instances[0].budget_bytes == GiB
    assert over.policy.tolerances["peak"].share == 0.05


@pytest.mark.parametrize(
    ("kind", "suffix"), {"json": ".json", "html": ".html", "markdown": ".md"}.items()
)
def test_a_folder_gets_a_file_for_each_run(tmp_path, kind, suffix):
    folder = tmp_path / "new" / "报告 folder"
    written = {write_report(REPORT, kind, target) for target in (f"{folder}/", str(folder))}
    assert [path.suffix for path in written] == [suffix, suffix]
    assert set(folder.iterdir()) == written


def test_a_full_disk_is_an_error_that_names_the_file():
    with pytest.raises(MemprofileError, match="cannot write /dev/full: No space left"):
        write_report(REPORT, "json", "/dev/full")


def test_fields_of_a_later_release_are_passed_over(tmp_path):
    document = json.loads(render(REPORT, "json")) | {"added_later": 1}
    (file := tmp_path / "report.json").write_text(json.dumps(document), encoding="utf-8-sig")
    assert read_report(file) == REPORT


REFUSED = {
    'no "tests" list': '{"format": 1, "tests": {}}',
    "has format 4": '{"format": 4, "tests": []}',
    r"missing required field `outcome` - at `\$.tests\[0\]`": '{"format":1,"tests":[{"id":"a"}]}',
    r"at `\$.tests\[0\].instances\[0\].pid`": render(REPORT, "json").replace("4321", '"4321"'),
    "not valid JSON": render(REPORT, "json")[:-100],
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_bad_report_is_named(tmp_path, reason):
    (file := tmp_path / "report.json").write_text(REFUSED[reason], encoding="utf-8")
    with pytest.raises(MemprofileError, match=f"report.json .*{reason}"):
        read_report(file)


@pytest.mark.parametrize(("number", "size"), [(2, 64), (3, 61)])
def test_an_older_report_names_its_card_as_its_baselines_now_do(tmp_path, number, size):
    card = replace(encoder(), device="910B3 61 GiB (real device)")
    file = tmp_path / "report.json"
    file.write_text(render(replace(report(record("t.py::t", card)), format=number), "json"))
    assert read_report(file).tests[0].instances[0].device == f"910B3 {size} GiB (real device)"
