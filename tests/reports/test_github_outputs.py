"""Markdown, annotations and JUnit properties."""

from dataclasses import replace

from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._reports import render
from pytest_memprofile._reports.annotations import annotations
from pytest_memprofile._reports.junit import properties
from tests.reports.parsing import rendered_markdown
from tests.reports.samples import encoder, engine, record, regression, report

COMMENT_LIMIT = 65_536


def test_markdown_gives_the_result_then_the_worst_then_the_figures():
    run = report(
        record("t.py::fine"), regression("t.py::bad"), regression("t.py::worse", growth=9 * MiB)
    )
    page = rendered_markdown(render(run, "markdown"))

    opening, _, rest = page.text.partition("virtual device")
    order = ["Memory gate failed", "largest change", "t.py::worse", "t.py::bad"]
    assert sorted(order, key=opening.index) == order
    order = ["t.py::worse", "cause", "t.py::bad", "memprofile merge", "t.py::fine", "Not measured"]
    assert sorted(order, key=rest.index) == order
    assert page.tags.count("tr") == 3 + 4


def test_markdown_of_a_clean_run_gives_no_advice():
    text = render(report(record()), "markdown")
    assert text.startswith("## ✅ Memory gate passed\n")
    assert "memprofile merge" not in text


def test_markdown_fits_a_comment_and_keeps_the_worst():
    def failing(number):
        name = f"{number}{'长' * 300}"
        profile = encoder(name, growth=number * MiB, notes=(name,))
        test = record(f"t.py::test[{name}]", replace(profile, device=name), against=[encoder(name)])
        verdicts = (replace(v, message=f"{name}\n  {v.message}") for v in test.verdicts)
        return replace(test, verdicts=tuple(verdicts))

    problems = tuple(f"{number}{'长' * 900}" for number in range(99))
    text = render(report(*map(failing, range(1, 301)), problems=problems), "markdown")

    assert len(text.encode()) < COMMENT_LIMIT
    assert text.split("### ")[1].startswith("❌ `300长")
    assert "more findings, in the HTML and JSON reports" in text
    assert text.count("<details") == text.count("</details>") == 3


def test_an_annotation_is_on_the_failing_tests_line():
    first, _ = annotations(report(record(), regression()), "packages/a,b/")
    assert first.startswith(
        "::error file=packages/a%2Cb/tests/test_x.py,line=7,title=memprofile layer_growth%3A vit"
        "::layer_growth: blocks keeps 1 MiB more after every layer (baseline 0 B, allowed 16 KiB)"
        "%0A  after each of 8 layers"
    )


def test_what_does_not_fail_the_run_is_no_error():
    assert annotations(report(record(), regression(outcome="xfailed"))) == []
    levels = [line.split()[0] for line in annotations(report(regression(), report_only=True))]
    assert levels == ["::warning", "::warning"]


def test_annotations_stop_where_github_would_drop_them():
    lines = annotations(report(*(regression(f"t.py::t{i}", growth=i * MiB) for i in range(1, 21))))
    assert len(lines) == 11
    assert lines[0].endswith("t.py::t20")
    assert "30 more findings" in lines[-1]


def test_junit_properties():
    test = record("t.py::t", engine(rank=1), encoder(growth=MiB), against=[encoder()])
    expected = {
        "memprofile.llm (rank 1).kv_cache_bytes": str(668 * MiB),
        "memprofile.llm (rank 1).check.fraction": "pass",
        "memprofile.vit.device": "virtual 4 GiB (virtual device)",
        "memprofile.vit.growth_bytes_per_layer": str(MiB),
        "memprofile.vit.check.layer_growth": "fail",
    }
    found = dict(properties(test))
    assert found.items() >= expected.items()
    assert "memprofile.vit.budget_bytes" not in found
