import pytest

from pytest_memprofile._data.report import Verdict
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._reports.terminal import failure_text, summary_lines
from tests.reports.samples import NPU, encoder, engine, record, regression, report

TEST = "tests/test_x.py::test_a"


def summary(*records, width=100, verbose=False, **changes):
    lines = summary_lines(report(*records, **changes), width=width, verbose=verbose)
    return [text for text, _ in lines]


def test_the_table_names_the_device_and_lines_up():
    assert summary(record(TEST, engine(), encoder("视觉")))[:5] == [
        "device: virtual 4 GiB (virtual device)",
        "instance   pid  budget    peak  weights  activation  KV cache",
        TEST,
        "  llm     4321   1 GiB   1 GiB  256 MiB     100 MiB   668 MiB",
        "  视觉    4321       -  10 MiB    8 MiB       2 MiB         -",
    ]


def test_a_long_name_gives_way_to_the_figures():
    table = summary(record(TEST + "x" * 200, engine("start" + "长" * 100 + "end")), width=80)[1:4]
    assert max(len(line) + line.count("长") for line in table) <= 80
    assert "start" in table[2]
    assert table[2].endswith("668 MiB")


def test_with_several_devices_each_instance_says_which():
    lines = summary(record(TEST, encoder(device=NPU)), record(TEST))
    assert "    on Ascend910B3 64 GiB (real device)" in lines


def test_the_engines_own_figures_are_shown_when_verbose():
    line = "    the engine's own figures: requested 1 GiB"
    assert line in summary(record(TEST, engine()), verbose=True)
    assert line not in summary(record(TEST, engine()))


def test_findings_come_worst_first_and_causes_before_symptoms():
    lines = summary(
        record("t.py::new", against=[]),
        regression("t.py::small", growth=1 * MiB),
        regression("t.py::large", growth=9 * MiB),
        record("t.py::unmeasured", encoder(errors=("the meter stopped",))),
    )
    headings = [line for line in lines if line.startswith(("FAIL", "ERROR"))]
    assert headings == [
        "ERROR t.py::unmeasured, vit",
        "FAIL t.py::large, vit",
        "FAIL t.py::small, vit",
        "FAIL t.py::new, vit",
    ]
    after = lines[lines.index(headings[1]) + 1 :]
    assert [line.split(":")[0] for line in after[:2]] == ["  layer_growth", "  peak"]


def test_an_error_of_the_whole_test_names_no_instance():
    unreadable = Verdict(check="baseline", instance="", status="error", message="is empty")
    assert f"ERROR {TEST}" in summary(record(TEST, verdicts=(unreadable,)))


def test_evidence_is_shown_where_pytest_shows_no_failure():
    assert not any("cause" in line for line in summary(regression()))
    assert any("cause" in line for line in summary(regression(), report_only=True))


def test_says_what_was_not_measured_and_why():
    compiled = encoder("compiled", stacks=(), compiled_stacks=("blocks",), notes=("sampled",))
    text = "\n".join(summary(record(TEST, engine(), compiled)))
    assert "blocks ran inside a compiled graph" in text
    assert "only one device is visible (2 instances)" in text
    assert "not measured for some instances (-v says why): fraction" in text
    assert "note: sampled" in text
    assert "given no fraction" in "\n".join(summary(record(TEST, engine(), compiled), verbose=True))


@pytest.mark.parametrize(
    ("run", "start", "colour"),
    [
        (report(record()), "Memory gate passed: 1 instance in 1 test; checks: 2 passed", "green"),
        (report(regression()), "Memory gate failed", "red"),
        (report(regression(), report_only=True), "Memory gate would fail (report only)", "yellow"),
        (report(regression(outcome="xfailed")), "Memory gate passed", "green"),
        (report(record(), problems=("a worker crashed",)), "Memory gate failed", "red"),
        (report(record(outcome="failed", body_passed=False)), "No memory check failed,", "yellow"),
        (report(record(verdicts=())), "Nothing was judged", "yellow"),
        (report(record(instances=(), verdicts=())), "Nothing was measured", "yellow"),
        (report(), "Nothing was measured", "yellow"),
    ],
)
def test_the_last_line_is_the_result(run, start, colour):
    text, markup = summary_lines(run, width=100, verbose=False)[-1]
    assert text.startswith(start)
    assert markup[colour]


def test_thousands_of_tests_fit_a_screen_or_two():
    failing = regression()
    lines = summary(*[failing] * 3000)
    assert len(lines) < 100
    assert "... and 2,985 more tests, which -v shows" in lines


def test_a_failure_shows_only_failing_verdicts_in_full():
    lines = failure_text(regression().verdicts).split("\n")
    assert lines[0] == (
        "layer_growth: blocks keeps 1 MiB more after every layer (baseline 0 B, allowed 16 KiB)"
    )
    assert lines[1].startswith("  after each of 8 layers")
    assert [line.split(":")[0] for line in lines if line[0] != " "] == ["layer_growth", "peak"]


def test_a_failure_names_its_instance_among_several():
    grown, level = encoder("draft", growth=MiB), encoder("a")
    test = record(TEST, grown, level, against=[encoder("draft"), level])
    assert failure_text(test.verdicts).split("\n")[0].endswith(" [draft]")
