"""Keeps the report files current, in case a crash in a test takes pytest's process with it."""

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path

from pytest_memprofile._data.report import Report
from pytest_memprofile._reports import write_report
from pytest_memprofile._reports.files import ReportKind
from pytest_memprofile._session.outcomes import Outcomes

# Each is written whole, so with many quick tests some are passed over.
_FREE_SECONDS = 2.0
_SHARE_OF_RUN = 0.02


class InterimReports:
    def __init__(
        self, targets: Mapping[ReportKind, str], outcomes: Outcomes, *, report_only: bool
    ) -> None:
        self.targets = dict(targets)  # a folder gives way to the file that was made in it
        self._outcomes, self._report_only = outcomes, report_only
        self._began, self._spent = time.monotonic(), 0.0

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        now = time.monotonic()
        if not self.targets or self._spent > _FREE_SECONDS + _SHARE_OF_RUN * (now - self._began):
            return
        problem = f"pytest did not finish: this report has only the tests before {nodeid}"
        with contextlib.suppress(Exception):  # the last writing meets it again, and reports it
            problems, tests = (problem, *self._outcomes.problems), self._outcomes.records()
            report = Report(report_only=self._report_only, problems=problems, tests=tests)
            for kind, target in self.targets.items():
                if _can_be_rewritten(Path(target)):
                    self.targets[kind] = str(write_report(report, kind, target))
        self._spent += time.monotonic() - now


def _can_be_rewritten(path: Path) -> bool:
    """/dev/stdout and a pipe cannot."""
    return path.is_dir() or (not path.is_symlink() and (path.is_file() or not path.exists()))
