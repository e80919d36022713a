"""Measures and judges each test, in the process that runs it."""

import contextlib
import os
import sys
import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import msgspec
import pytest

from pytest_memprofile._baselines import BaselineStore
from pytest_memprofile._data.report import TestRecord
from pytest_memprofile._errors import MemoryGateFailure, MemprofileError
from pytest_memprofile._processes.launchers import Launchers
from pytest_memprofile._reports import junit
from pytest_memprofile._reports.terminal import failure_text
from pytest_memprofile._session import benchmarks
from pytest_memprofile._session.collection import collected_id
from pytest_memprofile._session.device_use import DeviceUse
from pytest_memprofile._session.fixture import Memprofile
from pytest_memprofile._session.policies import Wishes, wishes_of
from pytest_memprofile._session.progress import Progress
from pytest_memprofile._session.records import Records, run_error, teardown_verdicts
from pytest_memprofile._session.settings import Settings
from pytest_memprofile._session.surroundings import Surroundings, shut_out_by_vllm_plugins

_Wrapper = Generator[None, Any, Any]


@dataclass
class _Attempt:
    wishes: Wishes
    unsent: TestRecord | None = None  # goes out on the next report


class Gate:
    def __init__(self, config: pytest.Config, settings: Settings, around: Surroundings) -> None:
        self.settings, self.spec, self.hub = settings, around.spec, around.hub
        self.devices = DeviceUse(self.spec, in_parallel=hasattr(config, "workerinput"))
        self.launchers = Launchers()
        self.progress = Progress(shown=config.getoption("verbose") >= 0)
        self.hub.on_reading = self.progress.hear
        self.starting = threading.RLock()  # instances start one at a time
        self.fixtures: list[Memprofile] = []
        self.in_test_body = False
        self._of_test: Memprofile | None = None
        self._records = Records(settings, BaselineStore(settings.baselines, config.rootpath))
        self._attempt = _Attempt(Wishes(settings.policy))

    @contextlib.contextmanager
    def fixture(self, request: pytest.FixtureRequest) -> Iterator[Memprofile]:
        if request.config.getoption("importmode") == "importlib":
            with contextlib.suppress(ValueError):  # a child cannot import such a module by name
                cloudpickle.register_pickle_by_value(request.module)
        fixture = Memprofile(self)
        self.fixtures.append(fixture)
        if request.scope == "function":
            self._of_test = fixture
        try:
            yield fixture
        finally:
            self.fixtures.remove(fixture)
            self._of_test = None
            fixture._close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> _Wrapper:
        self._attempt = _Attempt(Wishes(self.settings.policy))
        problem = None
        try:
            self._attempt = _Attempt(wishes_of(item, self.settings.policy))
            if self._attempt.wishes.enabled:
                self.devices.begin_test(self._attempt.wishes.devices)
        except MemprofileError as error:
            problem = error
        try:
            result = yield  # even then, or pytest would tear down what it had not set up
        except (Exception, pytest.fail.Exception):
            self._conclude(item, body_passed=False)  # a fixture's engine may have failed to start
            raise
        if problem:
            raise problem
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> _Wrapper:
        __tracebackhide__ = True
        benchmark = getattr(item, "funcargs", {}).get("benchmark")
        if hasattr(benchmark, "_raw_pedantic"):
            benchmarks.spare_timed_rounds(benchmark, self.hub)
        self.in_test_body = True
        try:
            result = yield
        except pytest.skip.Exception:
            self._pass_over()
            raise
        except (Exception, pytest.fail.Exception):
            with contextlib.suppress(Exception):  # the test's own exception wins
                self._close_its_instances()
            self._conclude(item, body_passed=False)
            raise
        finally:
            self.in_test_body = False
        try:
            self._close_its_instances()
        except Exception:
            self._conclude(item, body_passed=False)
            raise
        record = self._conclude(item, body_passed=True)
        if record and hasattr(benchmark, "extra_info"):
            benchmarks.add_figures(benchmark, record.instances)
        if record and not self.settings.report_only and any(v.fails for v in record.verdicts):
            raise MemoryGateFailure(failure_text(record.verdicts))
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> _Wrapper:
        try:
            return (yield)
        finally:
            self._judge_late_closes(item)
            if not self.hub.contacts():
                self.devices.release()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        record, self._attempt.unsent = self._attempt.unsent, None
        if record is None:
            return report
        failed_by_gate = call.excinfo is not None and call.excinfo.errisinstance(MemoryGateFailure)
        if call.excinfo is not None and not failed_by_gate:  # unittest's failures show only here
            record = replace(record, body_passed=False)
        if report.failed and (failed_by_gate or any(v.fails for v in record.verdicts)):
            _explain(report, failure_text(record.verdicts), alone=failed_by_gate)
        report.memprofile = msgspec.to_builtins(record)  # type: ignore[attr-defined]
        return report

    def pytest_keyboard_interrupt(self) -> None:
        for fixture in self.fixtures:
            fixture._abandon()

    def close(self) -> None:
        self.pytest_keyboard_interrupt()
        self.launchers.close()
        self.devices.release()
        self.progress.close()

    def _close_its_instances(self) -> None:
        """Here and not in the fixture's teardown, where a failing check would count as an error."""
        if self._of_test:
            self.hub.tell_all("settle")
            self._of_test._close(only_the_tests=True)

    def _pass_over(self) -> None:
        with contextlib.suppress(Exception):
            self._close_its_instances()
        self.hub.collect("discard")

    def _conclude(self, item: pytest.Item, *, body_passed: bool) -> TestRecord | None:
        self.progress.forget_all()
        if not self._attempt.wishes.enabled:
            self.hub.collect("discard")
            return None
        if_rerun = self._records.started_up_in.get(collected_id(item), ())
        readings = self.hub.collect("take", also=if_rerun)
        complaint = shut_out_by_vllm_plugins(self.spec, os.environ.get("VLLM_PLUGINS"))
        shut_out = complaint is not None and not readings and "vllm" in sys.modules
        if not readings and not shut_out:
            return None
        blank = replace(self._blank(item), body_passed=body_passed)
        if shut_out:
            blank = replace(blank, verdicts=(run_error("measurement", str(complaint)),))
        record = self._attempt.unsent = self._records.judged(blank, readings)
        item.user_properties[:] = [
            *(pair for pair in item.user_properties if not str(pair[0]).startswith("memprofile")),
            *junit.properties(record),
        ]
        return record

    def _judge_late_closes(self, item: pytest.Item) -> None:
        readings = self.hub.collect("take", only_closed=True)
        if readings and self._attempt.wishes.enabled:
            verdicts = teardown_verdicts(readings, self._attempt.wishes.policy)
            if verdicts:
                self._attempt.unsent = replace(self._blank(item), verdicts=tuple(verdicts))

    def _blank(self, item: pytest.Item) -> TestRecord:
        test_id, line = collected_id(item), item.location[1]
        return TestRecord(
            id=test_id,
            outcome="passed",  # until the reports say otherwise
            path=test_id.partition("::")[0],
            line=None if line is None else line + 1,
            policy=self._attempt.wishes.policy,
        )


def _explain(report: pytest.TestReport, text: str, *, alone: bool) -> None:
    """Show the verdicts: by themselves, or under the test's own traceback."""
    longrepr: Any = report.longrepr
    if alone and hasattr(longrepr, "chain"):
        from _pytest._code.code import ReprEntry, ReprTraceback

        entry = ReprEntry(text.splitlines(), None, None, None, "value")
        longrepr.reprtraceback = ReprTraceback([entry], None, "value")
        longrepr.reprcrash.message = text
        longrepr.chain = [(longrepr.reprtraceback, longrepr.reprcrash, None)]
    elif hasattr(longrepr, "addsection"):
        longrepr.addsection("memprofile", text)
    else:
        report.sections.append(("memprofile", text))
