"""A plugin for runs at a revision: it leaves tests out, and says how each ended and what it ran."""

import os
import sys
import tempfile
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import pytest

from pytest_memprofile import _import_log as import_log
from pytest_memprofile._data.report import NO_SUCH_TEST
from pytest_memprofile._data.trace import Event, Plan
from pytest_memprofile._session.collection import collected_id
from pytest_memprofile._session.opened_files import OpenedFiles
from pytest_memprofile._session.outcomes import outcome_of


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--memprofile-plan", metavar="F", help="given by `memprofile compare`")


@pytest.hookimpl(tryfirst=True, wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    file = Path(early_config.known_args_namespace.memprofile_plan)
    imports = tempfile.mkdtemp(dir=file.parent)  # each of xdist's workers has its own
    os.environ[import_log.FOLDER_VARIABLE] = imports
    import_log.start()
    plan = msgspec.json.decode(file.read_bytes(), type=Plan)
    early_config.pluginmanager.register(_Tracer(plan, Path(imports)), "memprofile-tracer")
    return (yield)


class _Tracer:
    """Writes from the process that runs the tests. One that crashes leaves no line."""

    def __init__(self, plan: Plan, imports: Path) -> None:
        self._plan, self._imports = plan, imports
        self._opened = OpenedFiles(plan.root)
        self._lasting: set[str] = set()  # files whose use may serve later tests too
        self._modules: set[str] = set()
        self._event = Event("")
        self._named: list[tuple[Path, str]] = []  # each path, and the test in it if one was named

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        """A test that was asked for may be from another revision, where pytest would run none."""
        config, args = session.config, []
        for argument in [] if config.getoption("pyargs") else config.args:
            path, _, name = argument.partition("::")
            file = Path(path).absolute()
            if file.exists():
                self._named.append((file, name))
                args.append(path)
            else:
                self._missing(config, file, name)
        if not config.getoption("pyargs"):
            config.args = list(dict.fromkeys(args))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write(Event(report.nodeid, "error" if report.failed else "skipped", _why(report)))

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        if any(name for _, name in self._named):
            for file, name in self._named:
                if name and not any(_is_named(item, file, name) for item in items):
                    self._missing(config, file, name)
            items[:] = [i for i in items if any(_is_named(i, *each) for each in self._named)]
        yield
        unwanted = set(self._plan.leave_out)
        left_out = [item for item in items if collected_id(item) in unwanted]
        items[:] = [item for item in items if collected_id(item) not in unwanted]
        config.hook.pytest_deselected(items=left_out)
        for item in left_out:
            self._write(Event(collected_id(item)))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "setup":
            self._event = Event(collected_id(item), "passed")
            self._lasting |= self._loaded()  # a fixture may keep what an ended process made
        if self._event.outcome == "passed" and outcome_of(report) != "passed":
            self._event = replace(self._event, outcome=outcome_of(report), reason=_why(report))
        if report.when == "teardown":
            imported = self._loaded()
            self._lasting |= self._opened.take() - imported  # by whom is not known
            files = {*imported, *self._lasting, os.path.realpath(item.path)}
            files.update(map(str, filter(None, [item.config.inipath])))
            packages = {file: import_log.installed_package(file) for file in sorted(files)}
            own = tuple(file for file, package in packages.items() if not package)
            installed = tuple(filter(None, packages.values()))
            self._write(replace(self._event, files=own, installed=installed, pid=os.getpid()))
        return report

    def _missing(self, config: pytest.Config, file: Path, name: str) -> None:
        test = f"{os.path.relpath(file, config.rootpath)}::{name}".removesuffix("::")
        self._write(Event(test, "error", NO_SUCH_TEST))

    def _loaded(self) -> set[str]:
        # pytest loads test modules and plugins by itself.
        for name in sys.modules.keys() - self._modules:
            self._modules.add(name)
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            import_log.log([file] if isinstance(file, str) and file.startswith("/") else [])
        return import_log.take(self._imports)

    def _write(self, event: Event) -> None:
        with Path(self._plan.trace).open("ab", buffering=0) as trace:
            trace.write(msgspec.json.encode(event) + b"\n")


def _is_named(item: pytest.Item, path: Path, name: str) -> bool:
    test = collected_id(item).partition("::")[2]
    is_test = not name or test == name or test.startswith((f"{name}::", f"{name}["))
    return is_test and item.path.resolve().is_relative_to(path.resolve())


def _why(report: Any) -> str:
    if isinstance(report.longrepr, tuple):
        return str(report.longrepr[2]).removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = str(report.longrepr).strip().splitlines()
    said = crash.message if crash else (lines or [""])[-1].removeprefix("E ")
    return str(said).strip().partition("\n")[0][:600]
