"""Writes the baselines and the reports at the end of a run. Workers never write."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pytest

from pytest_memprofile._backends import backend_of, cards_of
from pytest_memprofile._baselines import BaselineStore, recordable
from pytest_memprofile._baselines.unrecorded import BY_CHOICE, why_not_recorded
from pytest_memprofile._checks import OF_WORKLOAD
from pytest_memprofile._data.profile import MODE_NAMES
from pytest_memprofile._data.report import Report
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._printable import log_line
from pytest_memprofile._reports import write_report
from pytest_memprofile._reports.terminal import failure_text, summary_lines
from pytest_memprofile._session.code_that_ran import code_that_ran
from pytest_memprofile._session.collection import Collection
from pytest_memprofile._session.interim_reports import InterimReports
from pytest_memprofile._session.outcomes import Outcomes
from pytest_memprofile._session.records import Records
from pytest_memprofile._session.settings import Settings
from pytest_memprofile._session.skips import skipped_with_baselines

_MOST_LISTED = 20


class Controller:
    def __init__(
        self, config: pytest.Config, settings: Settings, spec: DeviceSpec, collection: Collection
    ) -> None:
        self.outcomes = Outcomes()
        self.interim = InterimReports(
            settings.reports, self.outcomes, report_only=settings.report_only
        )
        self._config, self._settings, self._spec = config, settings, spec
        self._collection = collection
        self._store = BaselineStore(settings.baselines, config.rootpath)
        self._report: Report | None = None
        self._lines: list[str] = []
        self._errors: list[str] = []

    def pytest_report_header(self) -> str:
        spec, settings = self._spec, self._settings
        doing = "updating baselines" if settings.update else "gating"
        doing = "reporting only" if settings.report_only and not settings.update else doing
        if not spec.is_virtual:
            return f"memprofile: {doing} on {cards_of(spec).product} (real device)"
        device = spec.virtual_device()
        count = f"{spec.count} × " if spec.count > 1 else ""
        size = f"{count}{device.model} {format_size(device.total_bytes)}"
        header = f"memprofile: {doing} on {size} ({MODE_NAMES[device.mode]})"
        if left_out := backend_of(spec).left_out:
            header += f", a virtual driver that leaves out {left_out}"
        return header

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._config.getoption("collectonly"):
            return
        self._errors += self.outcomes.errors
        blocked = False
        with self._reporting_own_faults():
            blocked = self._finish()
        failed = self._errors or (blocked and not self._settings.report_only)
        if failed and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        with self._reporting_own_faults():
            self._summarise(terminalreporter)
        for error in self._errors:
            for line in f"ERROR {error}".split("\n"):
                terminalreporter.write_line(log_line(line), red=True, bold=True)

    @contextlib.contextmanager
    def _reporting_own_faults(self) -> Iterator[None]:
        """Raised from these hooks, a fault would take pytest's own results down with it."""
        try:
            yield
        except MemprofileError as error:
            self._errors.append(str(error))
        except Exception:
            self._errors.append(f"a bug in pytest-memprofile:\n{traceback.format_exc()}")

    def _finish(self) -> bool:
        """Write the files, and say whether anything but the tests fails the run."""
        settings, outcomes = self._settings, self.outcomes
        tests = outcomes.records()
        code = code_that_ran(self._config.rootpath, tests)
        has_baseline = Records(settings, self._spec, self._store, self._collection).has_baseline
        skipped = skipped_with_baselines(outcomes, tests, self._store, has_baseline)
        report = Report(
            report_only=settings.report_only, tests=tests, code=code, uncompared=skipped
        )
        blocked = bool(outcomes.late_failures)
        problems = list(outcomes.problems)
        is_measured = any(test.instances and test.outcome != "skipped" for test in tests)
        if settings.require_measurement and not is_measured:
            problems.append("nothing was measured, and memprofile_require_measurement is set")
            blocked = True
        with self._reporting_own_faults():
            self._update_baselines(report)
        if settings.update:
            blocked |= self._list_unrecorded(report)
        self._report = replace(report, problems=tuple(problems))
        self._write_reports(replace(report, problems=(*problems, *self._errors)))
        return blocked

    def _summarise(self, terminal: Any) -> None:
        if self._report is None:
            return
        verbose = self._config.getoption("verbose") > 0
        terminal.write_sep("=", "memprofile")
        width = self._config.get_terminal_writer().fullwidth
        for line, markup in summary_lines(self._report, width=width, verbose=verbose):
            terminal.write_line(line, **markup)
        for test_id, verdict in () if self._settings.report_only else self.outcomes.late_failures:
            when = "at the limits" if verdict.check in OF_WORKLOAD else "in the teardown"
            terminal.write_line(log_line(f"FAILED {when} of {test_id}"), red=True)
            terminal.write_line(failure_text([verdict]))
        if skipped := self.outcomes.not_simulated:
            terminal.write_line(f"Skipped, as the simulation cannot run them: {skipped.total()}")
            for reason, count in skipped.most_common():
                terminal.write_line(log_line(f"  {count} × {reason}"), yellow=True)
        for line in self._lines:
            terminal.write_line(line)

    def _update_baselines(self, report: Report) -> None:
        settings = self._settings
        spec, device, cards = self._spec, None, 1
        if spec.is_virtual:
            device, cards = spec.virtual_device().label, spec.count
        else:
            with contextlib.suppress(MemprofileError):  # a failing driver must not cost the update
                cards = len(cards_of(spec).visible_devices())
        # Before the update, whose new files would make a wrong root look right.
        try:
            modules = self._collection.whole_modules()
            stale = self._store.stale(report.tests, modules, device=device, cards=cards)
        except MemprofileError as error:
            if settings.update and settings.prune:
                raise MemprofileError(f"no baseline was changed: {error}") from None
            stale = []
            self._lines.append(log_line(str(error)))
        if settings.update:
            self._lines += self._store.update(report.tests) or ["No baseline changed."]
        if not stale:
            return
        if settings.update and settings.prune:
            self._store.prune(stale)
            self._list("Removed these stale baselines:", stale)
        else:
            self._list("These baselines are stale; --memprofile-prune removes them:", stale)

    def _list_unrecorded(self, report: Report) -> bool:
        """Name the tests that ran and were not recorded, and say whether a failure kept any out."""
        left = [t for t in report.tests if (t.instances or t.vanished) and not recordable(t)]
        reasons = {skip.id: BY_CHOICE[skip.outcome] for skip in self.outcomes.skips() if skip.ran}
        reasons |= {test.id: why_not_recorded(test) for test in left}
        if reasons:
            entries = [log_line(f"{test}: {why}") for test, why in sorted(reasons.items())]
            self._list("These tests ran, and were not recorded:", entries)
        return any(test.outcome not in BY_CHOICE for test in left)

    def _list(self, heading: str, entries: Sequence[object]) -> None:
        shown = entries if self._config.getoption("verbose") > 0 else entries[:_MOST_LISTED]
        self._lines += [heading, *(f"  {entry}" for entry in shown)]
        if rest := len(entries) - len(shown):
            self._lines.append(f"  and {rest} more")

    def _write_reports(self, report: Report) -> None:
        for kind, target in self.interim.targets.items():
            with self._reporting_own_faults():
                self._lines.append(log_line(f"Wrote {write_report(report, kind, target)}"))
