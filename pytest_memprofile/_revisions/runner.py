"""Measures a revision: in a copy of it, in its own environment, and only as far as is needed."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from pytest_memprofile._compiler import fingerprint
from pytest_memprofile._data.report import Report, TestRecord
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._revisions import run_cache
from pytest_memprofile._revisions.arguments import Paths, names_hardware, refuse_unfit
from pytest_memprofile._revisions.comparison import has_run, why_not_simulated
from pytest_memprofile._revisions.environments import Choices, Say, cached_environment
from pytest_memprofile._revisions.git import Repository, Revision
from pytest_memprofile._revisions.pins import PinError, is_vllm_ascend
from pytest_memprofile._revisions.programs import run_program
from pytest_memprofile._revisions.pytest_process import Result, run_pytest
from pytest_memprofile._revisions.run_cache import Run
from pytest_memprofile._revisions.selection import out_of_reach
from pytest_memprofile._revisions.wheels import files_of

_DESCRIBE = """import importlib.util, json, sys
plugin = importlib.util.find_spec("pytest_memprofile")
print(json.dumps([sys.version, sys.path[1:], plugin and plugin.submodule_search_locations[0]]))"""

Measured = tuple[Revision, Run]


@dataclass(frozen=True)
class Options:
    pytest_arguments: Sequence[str]
    choices: Choices = Choices()  # noqa: RUF009  it is frozen
    python: Path | None = None
    all_tests: bool = False
    timeout: float | None = None


@dataclass(frozen=True)
class _Invocation:
    python: Path
    words: list[str]
    env: dict[str, str]
    environment: str  # a digest of these, and of what they lead to
    notes: tuple[str, ...]


class Runner:
    def __init__(self, repository: Repository, options: Options, say: Say) -> None:
        refuse_unfit(options.pytest_arguments)
        self.repository, self._options, self._say = repository, options, say
        # Always one folder, so that tests' ids and Python's bytecode carry over.
        self._copy = repository.scratch / repository.root.name.lstrip(".")
        self._ignored = repository.ignored()
        self._paths = Paths(repository.root, self._copy, self._ignored)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.repository.scratch / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            self._say(f"waiting for another memprofile command on {self.repository.root}")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def measure(
        self,
        revision: Revision,
        *,
        since: Measured | None = None,
        old_names: Mapping[str, str] | None = None,
    ) -> Run:
        """Tests that nothing has reached `since` another revision keep that one's figures."""
        self.repository.export(revision, self._copy)
        try:
            invocation = self._prepare(old_names or {})
        except PinError as error:
            return Run(problem=str(error).replace(f"{self._copy}{os.sep}", ""))
        key = fingerprint((), revision.tree, invocation.environment)
        earlier, reused = Run(), set[str]()
        if cached := run_cache.load(key):
            # A failure may have been the machine's or the network's, so that test runs again.
            earlier, reused = cached, _repeatable(cached.report)
            if self._options.all_tests:
                reused -= set(cached.report.left_out)
            if len(reused) == len(cached.report.tests) and not cached.report.problems:
                self._say("  from the cache")
                return cached
        elif since and not self._options.all_tests:
            earlier, reused = since[1], self._unreached(since, revision, invocation)
        cwd = self._paths.led(Path.cwd()) if self._paths.in_repository(".") else self._copy
        cwd.mkdir(parents=True, exist_ok=True)
        result = run_pytest(
            invocation.python,
            invocation.words,
            cwd=cwd,
            env=invocation.env,
            leave_out=reused,
            log=self.log_of(revision),
            timeout=self._options.timeout,
            say=self._say,
        )
        if problem := result.problem or self._other_code(revision, result):
            return Run(problem=problem)
        run = self._joined(result, invocation, earlier, is_same_revision=cached is not None)
        run_cache.store(key, run)
        return run

    def log_of(self, revision: Revision) -> Path:
        (logs := self.repository.scratch / ".logs").mkdir(exist_ok=True)
        return logs / f"{'work-tree' if revision.modified else revision.commit[:10]}.log"

    def root_prefix(self, report: Report) -> str:
        """pytest's root as a path from the repository's."""
        roots = (self._from_root(f"{c.path}/") for c in report.code if c.name == "tests")
        return next(roots, "")

    def _unreached(self, since: Measured, revision: Revision, invocation: _Invocation) -> set[str]:
        before, run = since
        if run.environment != invocation.environment or not run_cache.is_current(run):
            return set()
        changes = self.repository.changes(before, revision)
        return out_of_reach(run.loaded, changes, self._copy) & _repeatable(run.report)

    def _prepare(self, old_names: Mapping[str, str]) -> _Invocation:
        options, env, linked = self._options, dict(os.environ), []
        python = options.python or Path(sys.executable)
        on_hardware = names_hardware(options.pytest_arguments)
        if is_vllm_ascend(self._copy) and not (options.python or on_hardware):
            python = cached_environment(self._copy, options.choices, self._say)
            env.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles all of torch
        elif options.choices != Choices():
            raise MemprofileError(
                "--with, --vllm and --extension are for the environments that are made for "
                f"vllm-ascend, and these tests run in {python}; install what they need there"
            )
        else:
            linked = self._link_build_outputs()
        described = run_program(python, "-c", _DESCRIBE, cwd=Path("/"), doing=f"start {python}")
        version, path, plugin = json.loads(described.splitlines()[-1])
        if not plugin:
            raise MemprofileError(f"{python} does not have pytest-memprofile; install it there")
        # The copy goes first, also in place of each folder that an editable install has added.
        given = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
        editable = (folder for folder in path if self._paths.in_repository(folder))
        own = (folder for folder in (self._copy, self._copy / "src") if folder.is_dir())
        first = (*own, *map(self._paths.led, (*given, *editable)))
        env["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(map(str, first)))
        # Compiling takes memory, so each revision compiles afresh.
        env["VLLM_CACHE_ROOT"] = str(vllm_cache := self.repository.scratch / ".vllm")
        shutil.rmtree(vllm_cache / "torch_compile_cache", ignore_errors=True)

        words, outside = self._paths.translate(options.pytest_arguments, old_names)
        installed = sorted(each.name for folder in path for each in Path(folder).glob("*-info"))
        inputs = (file for each in (*outside, *linked) for file in run_cache.files_under(each))
        environment = fingerprint(
            files_of(Path(plugin)).values(),
            (version, installed, words, run_cache.digests(inputs), self._paths.led(".")),
            run_cache.lasting_variables(env),
        )
        built = [file.name for file in linked if file.suffix == ".so"]
        notes = [f"each revision ran the work tree's build of {', '.join(built)}"] if built else []
        return _Invocation(python, words, env, environment, tuple(notes))

    def _link_build_outputs(self) -> list[Path]:
        """What a build has put into a package, such as an extension, git does not have."""
        linked = []
        for path in map(Path, self._ignored):
            in_package = any((self._copy / p / "__init__.py").exists() for p in path.parents[:-1])
            is_cache = path.name.startswith(".") or path.name == "__pycache__"
            link = self._copy / path
            if in_package and not is_cache and link.parent.is_dir() and not os.path.lexists(link):
                link.symlink_to(self.repository.root / path)
                linked.append(self.repository.root / path)
        return linked

    def _other_code(self, revision: Revision, result: Result) -> str | None:
        """Why the figures are not the revision's, if something else stood in for its code."""
        remedy = "take it off the path that the tests set, such as pytest's `pythonpath`"
        tracked = self.repository.files(revision)
        for file in sorted({file for event in result.events.values() for file in event.files}):
            if (inside := self._paths.in_repository(file)) and inside.as_posix() in tracked:
                return f"{file} ran in place of the revision's own; {remedy}"
        for code in result.report.code:
            packages = {f"{code.name}/__init__.py", f"src/{code.name}/__init__.py"}
            is_elsewhere = not Path(code.path).resolve().is_relative_to(self._copy)
            if packages & tracked and is_elsewhere and code.name != "tests":
                return f"{code.name} ran from {code.path}, and not from the revision; {remedy}"
        return None

    def _joined(
        self, result: Result, invocation: _Invocation, earlier: Run, *, is_same_revision: bool
    ) -> Run:
        """A record of every test: the gate's, a bare one, or the earlier run's."""
        records = {record.id: record for record in result.report.tests}
        before = {record.id: record for record in earlier.report.tests}
        loaded, carried = {}, set()
        for test, event in result.events.items():
            if event.outcome is None:
                records[test], loaded[test] = before[test], earlier.loaded[test]
                carried.add(test)
                continue
            bare = TestRecord(id=test, outcome=event.outcome, body_passed=event.outcome == "passed")
            records[test] = replace(records.get(test, bare), reason=event.reason)
            loaded[test] = tuple(map(self._from_root, event.files))
        outside = {
            Path(file) for files in loaded.values() for file in files if file.startswith("/")
        }
        report = replace(
            result.report,
            tests=tuple(records[test] for test in sorted(records)),
            left_out=_among(carried, earlier.report.left_out if is_same_revision else carried),
            code=tuple(dict.fromkeys((*result.report.code, *earlier.report.code * bool(carried)))),
            notes=invocation.notes,
        )
        return Run(report, None, loaded, invocation.environment, run_cache.digests(outside))

    def _from_root(self, file: str) -> str:
        return file.removeprefix(f"{self._copy}{os.sep}")


def _repeatable(report: Report) -> set[str]:
    """The tests that the same code would end the same way."""
    return {
        record.id
        for record in report.tests
        if has_run(record) or record.outcome in ("skipped", "xfailed") or why_not_simulated(record)
    }


def _among(tests: set[str], those: Collection[str]) -> tuple[str, ...]:
    return tuple(sorted(tests.intersection(those)))
