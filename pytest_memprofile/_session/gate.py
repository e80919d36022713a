"""Measures and judges each test, in the process that runs it."""

import contextlib
import os
import sys
import traceback
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import cloudpickle
import msgspec
import pytest

from pytest_memprofile._baselines import BaselineStore
from pytest_memprofile._data.messages import Reading
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.report import NOT_SIMULATED, SKIP, TestRecord
from pytest_memprofile._devices import host_heap
from pytest_memprofile._errors import MemoryGateFailure, MemprofileError
from pytest_memprofile._processes import last_work, link
from pytest_memprofile._processes.launchers import Launchers
from pytest_memprofile._reports import junit
from pytest_memprofile._reports.terminal import failure_text
from pytest_memprofile._session import benchmarks, dead_workers, memory_only
from pytest_memprofile._session.collection import Collection, collected_id
from pytest_memprofile._session.fixture import GateState, Memprofile
from pytest_memprofile._session.late_workloads import LateWorkload, as_due, as_ended
from pytest_memprofile._session.outcomes import Skip, outcome_of, reason_of
from pytest_memprofile._session.policies import MarkerOptions, marker_options_of
from pytest_memprofile._session.records import Records, run_error
from pytest_memprofile._session.run_environment import RunEnvironment, excluded_by_vllm_plugins
from pytest_memprofile._session.settings import Settings
from pytest_memprofile._session.sharing import Use
from pytest_memprofile._simulation import refusals
from pytest_memprofile._verdicts.unfinished import refused_before_skip

_Wrapper = Generator[None, Any, Any]


@dataclass
class _Attempt:
    marked: MarkerOptions
    unsent: TestRecord | None = None  # goes out on the next report
    closed: list[Use] = field(default_factory=list)  # to be judged apart from the test
    refusals: list[str] = field(default_factory=list)  # what the virtual device could not do
    ended_early: list[Reading] = field(default_factory=list)  # taken while fixtures were set up
    stopped_by: str | None = None  # the test's own failure, if that does not count
    late_workloads: list[LateWorkload] = field(default_factory=list)


class Gate(GateState):
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        environment: RunEnvironment,
        collection: Collection,
    ) -> None:
        super().__init__(config, settings, environment)
        self._environment = environment
        self._of_test: Memprofile | None = None
        self._records = Records(
            settings, self.spec, BaselineStore(settings.baselines, config.rootpath), collection
        )
        self.own_memory = self._records.own_memory
        self._attempt = _Attempt(MarkerOptions(settings.policy))

    @contextlib.contextmanager
    def fixture(self, request: pytest.FixtureRequest) -> Iterator[Memprofile]:
        if request.config.getoption("importmode") == "importlib":
            with contextlib.suppress(ValueError):  # a child cannot import such a module by name
                cloudpickle.register_pickle_by_value(request.module)
        fixture = Memprofile(self, shared=request.scope != "function")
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
        self._attempt = _Attempt(MarkerOptions(self.settings.policy))
        self.sharing.begin_test()
        host_heap.begin_test()
        problem = None
        try:
            if self._environment.follow_fork():  # as under pytest-forked
                self.probes, self.launchers = self._environment.probes, Launchers()
            self._attempt = _Attempt(marker_options_of(item, self.settings.policy))
            self._environment.want_limits(self._wants_limits(self._attempt.marked))
            if self._attempt.marked.enabled:
                self.devices.begin_test(self._attempt.marked.devices)
        except MemprofileError as error:
            problem = error
        try:
            result = yield  # even then, or pytest would tear down what it had not set up
        except pytest.skip.Exception:
            self._skip_judging(item)
            raise
        except (Exception, pytest.fail.Exception) as error:
            self._skip_if_not_simulated(item, error)
            self._conclude(item, body_passed=False)  # a fixture's engine may have failed to start
            raise
        if problem:
            raise problem
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> _Wrapper:
        __tracebackhide__ = True
        if request.scope == "function":
            return (yield)
        name, before = fixturedef.argname, [client.engine_id for client in self.probes.clients()]
        with self._limits_as_marked(request.node):
            result = yield
        engines = dict.fromkeys(client.engine_id for client in self.probes.clients())
        started = [e for e in engines if e and e not in before]
        started = [e for e in started if self.sharing.history(e).fixture is None]  # by an inner one
        readings: list[Reading] = []
        if not self.in_test_body and not self._of_test:  # else the test's own work is among it
            readings = self.probes.collect("discard", lambda client: not client.is_starting)
        ended = [r for r in readings if r.closed and r.engine_id not in started]
        self._attempt.ended_early += ended
        label = f"{name}[{request.param_index}]" if hasattr(request, "param") else name
        self.sharing.note_set_up(name, label, [r for r in readings if r not in ended], started)
        request.addfinalizer(partial(self.sharing.forget_set_up, name))
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> _Wrapper:
        __tracebackhide__ = True
        benchmark = getattr(item, "funcargs", {}).get("benchmark")
        if hasattr(benchmark, "_raw_pedantic"):
            benchmarks.spare_timed_rounds(benchmark, self)
        self.in_test_body = True
        link.test_objects = partial(_objects_of, item)
        try:
            result = yield
        except pytest.skip.Exception:
            self._skip_judging(item)
            raise
        except (Exception, pytest.fail.Exception) as error:
            if not self._is_ignored_failure(item, error):
                self._skip_if_not_simulated(item, error)
                with contextlib.suppress(Exception):  # the test's own exception wins
                    self._close_its_instances()
                self._conclude(item, body_passed=False)
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the test's engines
            result = None
        finally:
            self.in_test_body = False
        self._skip_if_not_simulated(item)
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
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> _Wrapper:
        try:
            return (yield)
        finally:
            link.test_objects = dict
            self._judge_late_closes(item)
            if nextitem is None and self.probes.clients():  # nothing will end those that are left
                last_work.do_everywhere()
                self._with_workloads(self.sharing.uses(self.probes.collect("peek"), ()))
            self._judge_late_deaths(item)
            if not self.probes.clients():
                self.devices.release()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and (notes := refusals.notes(self.spec)):  # such as a mismatch of pins
            report.sections.append(("memprofile notes", "\n".join(notes)))
        record, self._attempt.unsent = self._attempt.unsent, None
        if call.when == "teardown" and (late := self._attempt.late_workloads):
            report.memprofile_workloads = msgspec.to_builtins(late)  # type: ignore[attr-defined]
        try:
            if report.skipped and not self.in_test_body:  # else it is a subtest's
                record = self._after_skip(item, record, report, call)
            if record is not None:
                self._attach(record, report, call)
        except Exception:  # from this hook, it would end the whole run
            _fail(report, f"memprofile could not report this test:\n{traceback.format_exc()}")
        return report

    def _after_skip(
        self,
        item: pytest.Item,
        record: TestRecord | None,
        report: pytest.TestReport,
        call: pytest.CallInfo[None],
    ) -> TestRecord | None:
        """Only the report shows every kind of skip and xfail, unittest's and a marker's too."""
        if not self._attempt.marked.enabled:
            return record
        if call.when == "call":
            self.sharing.forget_verdicts_of(collected_id(item))
        # A shared fixture raises its one exception again for each later test.
        carried = vars(call.excinfo.value) if call.excinfo and call.when == "setup" else {}
        instances = carried.setdefault("_memprofile_instances", record.instances if record else ())
        skip = Skip(collected_id(item), outcome_of(report), reason_of(report), bool(instances))
        left = replace(
            record or self._blank(item),
            outcome=skip.outcome,
            reason=skip.reason,
            instances=instances,
        )
        refused = refused_before_skip(left) if call.when != "teardown" else []
        if refused and self._records.has_baseline(skip.id):
            if not self.settings.report_only:
                _fail(report, failure_text(refused))
            return replace(left, verdicts=tuple(refused), body_passed=False)
        report.memprofile_skip = msgspec.to_builtins(skip)  # type: ignore[attr-defined]
        if skip.outcome == "xfailed" or call.when == "teardown":
            return record
        return replace(left, verdicts=()) if refused else None  # a comparison judges a refusal

    def _attach(
        self, record: TestRecord, report: pytest.TestReport, call: pytest.CallInfo[None]
    ) -> None:
        failed_by_gate = call.excinfo is not None and call.excinfo.errisinstance(MemoryGateFailure)
        if call.excinfo is not None and not failed_by_gate:  # unittest's failures show only here
            record = replace(record, body_passed=False)
            self.sharing.forget_verdicts_of(record.id)
        is_explained = all(v.check == SKIP for v in record.verdicts if v.fails)
        if report.failed and not is_explained:
            _explain(report, failure_text(record.verdicts), alone=failed_by_gate)
        report.memprofile = msgspec.to_builtins(record)  # type: ignore[attr-defined]

    def pytest_keyboard_interrupt(self) -> None:
        for fixture in self.fixtures:
            fixture._abandon()

    def close(self) -> None:
        self.pytest_keyboard_interrupt()
        self.launchers.close()
        self.devices.release()
        self.progress.close()

    def _wants_limits(self, marked: MarkerOptions) -> bool:
        return marked.enabled and (self.settings.limits if marked.limits is None else marked.limits)

    def _limits_as_marked(self, scope: pytest.Collector) -> AbstractContextManager[None]:
        """A shared fixture's engines follow its scope, not the test that happens to be first."""
        marked = self._attempt.marked
        with contextlib.suppress(MemprofileError):  # it has failed the test already
            marked = marker_options_of(scope, self.settings.policy)
        return self._environment.wanting_limits(self._wants_limits(marked))

    def _refusals(self) -> list[str]:
        self._attempt.refusals += refusals.take_refusals(self.spec)
        return self._attempt.refusals

    def _is_ignored_failure(self, item: pytest.Item, error: BaseException) -> bool:
        if not (self.settings.memory_only and self._attempt.marked.enabled) or self._refusals():
            return False
        readings = (client.ask("peek") for client in self.probes.clients())
        if not memory_only.is_tests_own(error, (r.profile for r in readings if r)):
            return False
        said = "".join(traceback.format_exception_only(error))
        self._attempt.stopped_by = memory_only.where_it_stopped(error, item.path)
        item.add_report_section("call", "memprofile", f"This did not count:\n{said}")
        return True

    def _skip_if_not_simulated(self, item: pytest.Item, error: BaseException | None = None) -> None:
        """A test that has a baseline was simulated once, so it fails in place of being skipped."""
        __tracebackhide__ = True
        if not self.settings.memory_only:
            return
        reasons = self._refusals()
        if error and not reasons:
            has_engines = bool(self.probes.clients())
            reasons = memory_only.not_simulated(error, self.spec, has_engines=has_engines)
        if reasons and not self._records.has_baseline(collected_id(item)):
            self._skip_judging(item)
            pytest.skip(f"{NOT_SIMULATED}: {reasons[0]}")

    def _close_its_instances(self) -> None:
        """Here and not in the fixture's teardown, where a failing check would count as an error."""
        for fixture in self.fixtures:
            fixture._free_dropped_results()
        if self._of_test:
            self.probes.tell_all("after_test")
            self._of_test._close(only_the_tests=True)

    def _skip_judging(self, item: pytest.Item) -> None:
        with contextlib.suppress(Exception):
            self._close_its_instances()
        self._refusals()  # or the next test would be blamed for them
        uses = self._uses(item, body_passed=False)
        self._attempt.closed += [use for use in uses if use.closed and use.history.shared]
        marked, blank = self._attempt.marked, replace(self._blank(item), body_passed=False)
        if marked.enabled and any(use.involved for use in uses):  # for what they were refused
            self._attempt.unsent = self._records.judged(blank, uses, marked, counts=False)

    def _uses(self, item: pytest.Item, *, body_passed: bool) -> list[Use]:
        self.progress.forget_all()
        readings, self._attempt.ended_early = (
            [*self._attempt.ended_early, *self.probes.collect("take")],
            [],
        )
        # The request also knows of those that were asked for by getfixturevalue.
        fixtures = getattr(getattr(item, "_request", None) or item, "fixturenames", ())
        uses = self._with_workloads(self.sharing.uses(readings, list(fixtures)))
        for use in uses:
            history = use.history
            if not body_passed:  # a shared instance that could not start may be why
                use.involved |= any(profile.raised for profile in use.ranks)
            if use.involved and history.shared and history.fallback is None:
                history.last_test, history.fallback = collected_id(item), self._of_module(item)
        return uses

    def _with_workloads(self, uses: list[Use]) -> list[Use]:
        """A workload that an earlier test is waiting for is judged on that test's terms."""
        for use in uses:
            if use.closed:
                use.ranks = list(map(as_ended, use.ranks))
            is_over = use.closed or any(p.workload and p.workload.state != "due" for p in use.ranks)
            if is_over and use.history.awaiting:
                self._attempt.late_workloads += self._records.late_workloads(use)
                use.ranks = list(map(as_due, use.ranks))
        return uses

    def _of_module(self, item: pytest.Item) -> Policy | None:
        with contextlib.suppress(MemprofileError):  # it has failed the test already
            marked = marker_options_of(item.getparent(pytest.Module) or item, self.settings.policy)
            return marked.policy if marked.enabled else None
        return None

    def _conclude(self, item: pytest.Item, *, body_passed: bool) -> TestRecord | None:
        uses = self._uses(item, body_passed=body_passed)
        marked, reasons = self._attempt.marked, self._refusals()
        counts = marked.enabled and body_passed and not _is_expected_to_fail(item)
        self._attempt.closed += [
            use
            for use in uses
            if use.closed and use.history.shared and not (counts and use.involved)
        ]
        ranks = [profile for use in uses for profile in use.ranks]
        died = dead_workers.verdicts(ranks, body_passed=body_passed)
        if not marked.enabled:
            return None
        for use in uses:
            if use.involved and marked.policy not in use.history.policies:
                use.history.policies.append(marked.policy)
        stopped_by = self._attempt.stopped_by
        blank = replace(self._blank(item), body_passed=body_passed, stopped_by=stopped_by)
        complaint = excluded_by_vllm_plugins(self.spec, os.environ.get("VLLM_PLUGINS"))
        if complaint and not any(use.involved for use in uses) and "vllm" in sys.modules:
            blank = replace(blank, verdicts=(run_error("measurement", complaint),))
        refused = (run_error("measurement", reason) for reason in reasons)
        blank = replace(blank, verdicts=(*blank.verdicts, *refused, *died))
        record = self._records.judged(blank, uses, marked, counts=counts)
        if notes := refusals.notes(self.spec):
            noted = (replace(p, notes=(*p.notes, *notes)) for p in record.instances)
            record = replace(record, instances=tuple(noted))
        if not (record.instances or record.verdicts or record.vanished):
            return None
        self._attempt.unsent = record
        item.user_properties[:] = [
            *(pair for pair in item.user_properties if not str(pair[0]).startswith("memprofile")),
            *junit.properties(record),
        ]
        return record

    def _judge_late_closes(self, item: pytest.Item) -> None:
        attempt = self._attempt
        readings = [
            *attempt.ended_early,
            *self.probes.collect("take", lambda client: client.has_ended),
        ]
        policy = attempt.marked.policy if attempt.marked.enabled else None
        verdicts = [
            verdict
            for use in (*attempt.closed, *self._with_workloads(self.sharing.uses(readings, ())))
            for verdict in self._records.after_its_tests(use, policy, collected_id(item))
            if verdict.fails or verdict.faults or verdict.left or attempt.marked.enabled
        ]
        if verdicts:
            attempt.unsent = replace(self._blank(item), verdicts=tuple(verdicts))

    def _judge_late_deaths(self, item: pytest.Item) -> None:
        attempt = self._attempt
        if (died := dead_workers.verdicts((), body_passed=True)) and attempt.marked.enabled:
            record = attempt.unsent or self._blank(item)
            attempt.unsent = replace(record, verdicts=(*record.verdicts, *died))

    def _blank(self, item: pytest.Item) -> TestRecord:
        test_id, line = collected_id(item), item.location[1]
        return TestRecord(
            id=test_id,
            outcome="passed",  # until the reports say otherwise
            path=test_id.partition("::")[0],
            line=None if line is None else line + 1,
            policy=self._attempt.marked.policy,
        )


def _is_expected_to_fail(item: pytest.Item) -> bool:
    from _pytest.skipping import evaluate_xfail_marks

    if item.config.getoption("runxfail", False):
        return False
    by_unittest = getattr(getattr(item, "obj", None), "__unittest_expecting_failure__", False)
    return bool(by_unittest or evaluate_xfail_marks(item))


def _objects_of(item: pytest.Item) -> dict[str, object]:
    """What outlives the test's body, and is still the test's own."""
    attributes = getattr(getattr(item, "instance", None), "__dict__", {})
    objects = {f"self.{name}": value for name, value in attributes.items()}
    objects.update(getattr(item, "funcargs", None) or {})
    return {
        name: value
        for name, value in objects.items()
        if not str(type(value).__module__).startswith(("_pytest", "pytest_"))
    }


def _fail(report: pytest.TestReport, text: str) -> None:
    report.outcome, report.longrepr = "failed", text
    vars(report).pop("wasxfail", None)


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
