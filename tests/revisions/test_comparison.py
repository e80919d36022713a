"""One run against another, on made-up profiles."""

from dataclasses import replace

import pytest

from pytest_memprofile._data.profile import Retained, Teardown
from pytest_memprofile._data.report import NOT_SIMULATED, TestRecord, Verdict
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._reports.digest import Digest
from pytest_memprofile._revisions.comparison import compare
from pytest_memprofile._simulation.refusals import missing_for_lack_of_cann
from tests.reports.samples import encoder, engine, record, report

A, B = "t.py::test_a", "t.py::test_b"
NO_OPERATOR = missing_for_lack_of_cann("'_OpNamespace' '_C_ascend' object has no attribute 'fused'")
NO_MOONCAKE = missing_for_lack_of_cann("No module named 'mooncake'")


def ran(*profiles, test=A, **changes):
    return record(test, *profiles, against=[], **changes)


def ended(outcome, reason, test=A):
    return TestRecord(id=test, outcome=outcome, body_passed=False, reason=reason)


def refused(reason):
    error = Verdict(check="measurement", instance="", status="error", message=reason)
    return replace(ran(engine(excess=200 * MiB), body_passed=False), verdicts=(error,))


def outliving(mib, line="model.py:7 in load"):
    closed = Teardown(mib * MiB, (Retained(1, mib * MiB, line=line),))
    return replace(encoder(teardown=closed), engine="factory")


def with_stack(path, growth=0):
    return encoder(stacks=(replace(encoder(growth=growth).stacks[0], path=path),))


def result(base, head):
    """The title, and all that is said. A sound test beside them gives something to compare."""
    sound = ran(engine("other"), test="other.py::test_sound")
    digest = Digest(compare(report(sound, *base), report(sound, *head), same_tests=True))
    said = [*(f.verdict.message for f in digest.notable + digest.gains), *digest.remarks]
    return digest.title, "\n".join([*said, *(text for _, text in digest.obstacles)])


PASSED, FAILED, UNCOMPARED = "Memory gate passed", "Memory gate failed", "Could not compare"
KNOWN, WARNED = f"{PASSED} with 1 known fault", f"{PASSED} with warnings"
CASES = {
    "a fault of both": ([ran(outliving(64))], [ran(outliving(64))], KNOWN, "the base has it too"),
    "that moved": ([ran(outliving(64))], [ran(outliving(64, "b.py:1 in f"))], KNOWN, "known"),
    "that shrank": ([ran(outliving(64))], [ran(outliving(32))], KNOWN, "shrunk by 32 MiB"),
    "that grew": ([ran(outliving(64))], [ran(outliving(66))], FAILED, "grown by 2 MiB"),
    "that is gone": ([ran(outliving(64))], [ran(outliving(0))], PASSED, "64 MiB is gone"),
    "that is new": ([ran(outliving(0))], [ran(outliving(64))], FAILED, "still holds 64 MiB"),
    "a new test with an old fault": (
        [ran(outliving(64))],
        [ran(outliving(64)), ran(outliving(99), test=B)],
        f"{PASSED} with warnings and 2 known faults",
        "other tests of the base have it",
    ),
    "a new test with a new fault": (
        [ran(outliving(64))],
        [ran(outliving(64)), ran(outliving(64, "b.py:1 in f"), test=B)],
        FAILED,
        "still holds",
    ),
    "a renamed instance": ([ran()], [ran(encoder("fused"))], PASSED, "fused in t.py::test_a was"),
    "renamed, and grown": ([ran()], [ran(encoder("fused", weights=99 * MiB))], FAILED, "up by"),
    "a renamed stack": ([ran()], [ran(with_stack("layers"))], PASSED, ""),
    "renamed, and growing": ([ran()], [ran(with_stack("layers", MiB))], FAILED, "(baseline 0 B"),
    "a stack gone": ([ran()], [ran(encoder(stacks=()))], FAILED, "which was not measured"),
    "an instance gone": ([ran(encoder(), engine())], [ran()], FAILED, "did not start or use it"),
    "every instance gone": ([ran()], [TestRecord(id=A, outcome="passed")], FAILED, "did not start"),
    "other parameters": (
        [ran(test=f"{A}[2]")],
        [ran(test=f"{A}[3]")],
        PASSED,
        "was t.py::test_a[2]",
    ),
    "an unlike test in its place": ([ran()], [ran(engine(), test=B)], UNCOMPARED, "no such test"),
    "now skipped": ([ran()], [ended("skipped", "later")], UNCOMPARED, "it was skipped: later"),
    "now broken": ([ran()], [ended("failed", "KeyError")], UNCOMPARED, "it failed: KeyError"),
    "its module broken": ([ran()], [ended("error", "SyntaxError", "t.py")], UNCOMPARED, "not load"),
    "now out of memory": ([ran()], [ended("failed", "OutOfMemoryError")], FAILED, "ran out of"),
    "broken in both": (
        [ended("failed", "x")],
        [ended("failed", "x")],
        WARNED,
        "in the base either",
    ),
    "mended": ([ended("failed", "x")], [ran()], WARNED, "in the base, it failed: x"),
    "mended, with a fault": ([ended("failed", "x")], [ran(outliving(64))], UNCOMPARED, "may not"),
    "no memory test": ([TestRecord(id=A, outcome="passed")], [ended("failed", "x")], PASSED, ""),
    "a missing operator": ([ran(engine())], [refused(NO_OPERATOR)], UNCOMPARED, "operator fused"),
    "missing in both": ([refused(NO_OPERATOR)], [refused(NO_OPERATOR)], UNCOMPARED, "fused"),
    "missing, and skipped": (
        [ran()],
        [ended("skipped", f"{NOT_SIMULATED}: {NO_OPERATOR}")],
        UNCOMPARED,
        "operator fused",
    ),
    "never simulated": ([refused(NO_MOONCAKE)], [refused(NO_MOONCAKE)], WARNED, "needs CANN"),
}


@pytest.mark.parametrize(("base", "head", "title", "said"), CASES.values(), ids=CASES)
def test_the_verdict(base, head, title, said):
    found, text = result(base, head)
    assert found == title
    assert said in text


def test_leaving_tests_out_is_no_pass_if_the_base_measured_none():
    for test, failed in ((TestRecord(id=A, outcome="passed"), True), (ran(), False)):
        compared = compare(report(test), report(test, left_out=(A,)), same_tests=True)
        assert Digest(compared).failed == failed


def test_an_operator_with_other_arguments_is_missing_too():
    error = "expected at most 2 argument(s). Declaration: _C_ascend::fused(Tensor x) -> Tensor"
    assert "has an operator fused with other arguments" in missing_for_lack_of_cann(error)
    assert missing_for_lack_of_cann("Declaration: aten::add(Tensor x) -> Tensor") is None
