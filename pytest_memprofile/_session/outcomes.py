"""Pieces each test's record together from pytest's reports, whichever worker sent them."""

from collections import Counter
from dataclasses import dataclass, replace

import msgspec
import pytest

from pytest_memprofile._data.report import NOT_SIMULATED, Outcome, TestRecord, Verdict
from pytest_memprofile._session.late_workloads import LateWorkload, with_workloads

_WORST_FIRST: tuple[Outcome, ...] = ("failed", "error", "xfailed", "xpassed", "skipped", "passed")


@dataclass(frozen=True)
class Skip:
    """A skip or an expected failure, of a test or of a module."""

    id: str
    outcome: Outcome
    reason: str | None
    ran: bool = False  # it had started or used an instance


@dataclass
class _Run:
    outcome: Outcome = "passed"
    record: TestRecord | None = None
    failed_by_itself: bool = False
    skip: Skip | None = None
    skipped_subtest: str | None = None  # the first one's reason


class Outcomes:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.not_simulated = Counter[str]()  # skipped tests, by reason
        self.errors: list[str] = []  # of the gate itself
        self.late_failures: list[tuple[str, Verdict]] = []
        self._runs: dict[str, _Run] = {}
        self._workloads: list[LateWorkload] = []
        self._uncollected: list[Skip] = []

    def records(self) -> tuple[TestRecord, ...]:
        records = (
            replace(
                with_workloads(run.record, self._workloads) if self._workloads else run.record,
                outcome=run.outcome,
                body_passed=run.record.body_passed and not run.failed_by_itself,
            )
            for run in self._runs.values()
            if run.record
        )
        return tuple(sorted(records, key=lambda record: record.id))

    def skips(self) -> list[Skip]:
        return [*self._uncollected, *(run.skip for run in self._runs.values() if run.skip)]

    def skipped_subtests(self) -> dict[str, str]:
        """The reason, by the id of the measured test."""
        return {
            run.record.id: run.skipped_subtest
            for run in self._runs.values()
            if run.record and run.skipped_subtest is not None
        }

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self._uncollected.append(Skip(report.nodeid, "skipped", reason_of(report)))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if str(report.outcome) == "rerun":  # only the last attempt counts
            self._runs.pop(report.nodeid, None)
            return
        if workloads := getattr(report, "memprofile_workloads", None):
            for late in msgspec.convert(workloads, list[LateWorkload]):
                self._workloads.append(late)
                self.late_failures += [(late.test_id, v) for v in late.verdicts if v.fails]
        if _is_of_subtest(report) and not report.failed:  # the test goes on, and has its own
            if report.skipped:
                run = self._runs.setdefault(report.nodeid, _Run())
                run.skipped_subtest = run.skipped_subtest or reason_of(report) or ""
            return
        if report.skipped and isinstance(report.longrepr, tuple):
            _, found, reason = report.longrepr[2].partition(f"{NOT_SIMULATED}: ")
            self.not_simulated.update([reason] if found else [])
        sent, outcome = getattr(report, "memprofile", None), outcome_of(report)
        if sent is None and outcome == "passed":
            return
        run = self._runs.setdefault(report.nodeid, _Run())
        run.outcome = min(run.outcome, outcome, key=_WORST_FIRST.index)
        if skip := getattr(report, "memprofile_skip", None):
            run.skip = msgspec.convert(skip, Skip)
        if report.when not in ("setup", "call", "teardown"):
            self.problems.append(f"the worker running {report.nodeid} crashed, so it is unmeasured")
        if report.failed and (sent is None or report.when == "teardown"):
            run.failed_by_itself = True
        if sent is None:
            return
        try:
            record = msgspec.convert(sent, TestRecord)
        except msgspec.ValidationError as error:
            self.errors.append(f"the figures of {report.nodeid} are unreadable: {error}")
            return
        if report.when == "teardown":
            self.late_failures += [(record.id, v) for v in record.verdicts if v.fails]
            if run.outcome == "xfailed":  # whose failures read as expected, which these are not
                failed = (v for v in record.verdicts if v.fails)
                self.problems += [
                    f"{v.check} failed for {v.instance}: {v.headline}" for v in failed
                ]
            record = _with_late_verdicts(run.record, record) if run.record else record
        run.record = record


def _with_late_verdicts(record: TestRecord, late: TestRecord) -> TestRecord:
    replaced = {(verdict.check, verdict.instance_key) for verdict in late.verdicts}
    earlier = [
        v
        for v in record.verdicts
        if v.fails or v.faults or (v.check, v.instance_key) not in replaced
    ]
    return replace(record, verdicts=(*earlier, *late.verdicts))


def _is_of_subtest(report: pytest.TestReport) -> bool:
    return type(report).__name__.lower() == "subtestreport"  # pytest's, or pytest-subtests'


def reason_of(report: pytest.TestReport | pytest.CollectReport) -> str | None:
    """What a skip or an xfail gave as its reason."""
    said = getattr(report, "wasxfail", "")
    if isinstance(report.longrepr, (tuple, list)):
        said = report.longrepr[2].removeprefix("Skipped").removeprefix(": ")
    return said.removeprefix("reason: ").strip().partition("\n")[0] or None


def outcome_of(report: pytest.TestReport) -> Outcome:
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    if report.failed:
        return "failed" if report.when == "call" else "error"
    return "skipped" if report.skipped else "passed"
