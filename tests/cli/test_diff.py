from dataclasses import replace

import pytest

from pytest_memprofile._data.policy import Policy, Tolerance
from pytest_memprofile._data.report import Verdict
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._reports import read_report
from tests.reports.samples import NPU, encoder, engine, record

TEST = "t.py::test_a"


def ran(*profiles, test=TEST, **changes):
    """As in a project that stores no baselines."""
    return record(test, *profiles, against=[], **changes)


@pytest.fixture
def diff(command, save):
    def run(base, head, *options, **changes):
        return command("diff", save("base/", *base), save("head/", *head, **changes), *options)

    return run


def test_the_same_figures_pass(diff):
    result = diff([ran()], [ran()], "--json", "diff.json")
    assert result.status == 0
    assert "Memory gate passed:" in result.out
    assert read_report("diff.json").tests[0].outcome == "passed"


def test_growth_fails_even_if_head_recorded_it_or_only_reported(diff):
    result = diff([ran()], [record(TEST, encoder(growth=MiB))], report_only=True)
    assert result.status == 1
    assert "blocks keeps 1 MiB more after every layer (baseline 0 B" in result.out


def test_a_smaller_kv_cache_fails(diff):
    result = diff([ran(engine())], [ran(engine(activation=300 * MiB))])
    assert result.status == 1
    assert "kv_floor: the KV cache shrank by 200 MiB" in result.out


def test_mending_a_base_that_failed_passes(diff):
    assert diff([ran(encoder(growth=MiB))], [ran()]).status == 0


@pytest.mark.parametrize(("excess", "status"), [(200, 0), (220, 1)])
def test_a_fault_that_the_base_has_fails_only_if_it_grew(diff, excess, status):
    result = diff([ran(engine(excess=200 * MiB))], [ran(engine(excess=excess * MiB))])
    assert result.status == status
    assert "more than its budget" in result.out


@pytest.mark.parametrize("filtered", [False, True])
def test_a_warning_that_head_filtered_out_stays_out(diff, filtered):
    base = ran(replace(engine(excess=200 * MiB), kv_cache_bytes=0, sizing=None))
    head = replace(base, verdicts=()) if filtered else base
    assert ("more than its budget" in diff([base], [head]).out) != filtered


def test_the_tests_own_tolerances_hold(diff):
    lenient = Policy(tolerances={"peak": Tolerance(share=1.0)})
    assert diff([ran()], [ran(encoder(weights=12 * MiB), policy=lenient)]).status == 0


def test_new_and_vanished_tests_warn(diff):
    result = diff(
        [ran(), ran(test="t.py::test_old")], [ran(), ran(engine(), test="t.py::test_new")]
    )
    assert result.status == 0
    assert "WARN t.py::test_new" in result.out
    assert "WARN could not compare t.py::test_old: the base measured it" in result.out


@pytest.mark.parametrize(
    ("base", "head"),
    [
        ([], []),
        ([ran()], []),
        ([ran()], [ran(engine(), test="t.py::test_other")]),
        ([ran(encoder(device=NPU))], [ran()]),
        ([ran(body_passed=False)], [ran()]),
        ([ran(encoder(errors=("the meter stopped",)))], [ran()]),
        ([ran()], [ran(outcome="skipped")]),
    ],
)
def test_never_passes_when_nothing_could_be_compared(diff, base, head):
    result = diff(base, head)
    assert result.status == 1
    assert "Could not compare" in result.out


def test_a_test_that_broke_before_it_was_measured_fails(diff):
    other = ran(test="t.py::test_b")
    broken = ran(instances=(), verdicts=(), outcome="failed", body_passed=False)
    result = diff([ran(), other], [broken, other])
    assert result.status == 1
    assert f"{TEST}: in the head, it failed" in result.out


def test_a_crashed_worker_in_head_fails(diff):
    assert diff([ran()], [ran()], problems=("a worker crashed",)).status == 1


def test_a_failure_that_the_profiles_do_not_hold_is_kept(diff):
    late = Verdict(check="teardown", instance="vit", status="fail", message="still holds 1 GiB")
    result = diff([ran()], [replace(ran(), verdicts=(late,))])
    assert result.status == 1
    assert "still holds 1 GiB" in result.out


def test_across_devices_prints_each_figures_error_and_judges_nothing(diff):
    real = replace(engine(activation=200 * MiB), device_info=NPU)
    result = diff([ran(engine(activation=150 * MiB))], [ran(real)], "--across-devices")
    assert result.status == 0
    (row,) = (line for line in result.out.splitlines() if "activation" in line)
    assert row.split()[1:5] == ["150", "MiB", "200", "MiB"]
    assert row.endswith("-25.0%")


def test_across_devices_needs_a_test_in_common(diff):
    assert diff([ran()], [ran(test="t.py::test_b")], "--across-devices").status == 2
