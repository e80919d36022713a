"""Measures a revision: in a copy of it, in its own environment, and only as far as is needed."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout

from pytest_memprofile._compiler import fingerprint
from pytest_memprofile._data.report import Report, TestRecord
from pytest_memprofile._revisions import run_cache
from pytest_memprofile._revisions.arguments import Paths, refuse_unfit
from pytest_memprofile._revisions.comparison import has_run, why_not_simulated
from pytest_memprofile._revisions.git import Repository, Revision
from pytest_memprofile._revisions.invocation import Invocation, Options, prepare
from pytest_memprofile._revisions.lines_run import Watched, not_watched, seen_by_test
from pytest_memprofile._revisions.pins import PinError
from pytest_memprofile._revisions.pytest_process import Result, run_pytest
from pytest_memprofile._revisions.run_cache import Run
from pytest_memprofile._revisions.selection import apart_from_the_rest, out_of_reach
from pytest_memprofile._revisions.venvs import Say

Measured = tuple[Revision, Run]


class Runner:
    def __init__(self, repository: Repository, options: Options, say: Say) -> None:
        refuse_unfit(options.pytest_arguments)
        self.repository, self._options, self._say = repository, options, say
        # Always one folder, so that tests' ids and Python's bytecode carry over.
        self._copy = repository.scratch / repository.root.name.lstrip(".")
        self._paths = Paths(repository.root, self._copy, repository.ignored())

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
        newest: Revision,
        since: Measured | None = None,
        watched: Watched | None = None,
    ) -> Run:
        """Tests that nothing has reached `since` another revision keep that one's figures.

        pytest's arguments name files as `newest` has them. The run says which of the `watched`
        lines each test ran.
        """
        watched = watched or {}
        empty = self.repository.export(revision, self._copy)
        old_names = self.repository.changes(revision, newest).old_names
        try:
            invocation = prepare(self._paths, self._options, old_names, self._say)
        except PinError as error:
            return Run(problem=str(error).replace(f"{self._copy}{os.sep}", ""))
        if empty:
            note = f"submodules left empty, as the clone lacks their commits: {', '.join(empty)}"
            invocation = replace(invocation, notes=(*invocation.notes, note))
        key = fingerprint((), revision.tree, invocation.digest, empty)
        earlier, reused = Run(), set[str]()
        if cached := run_cache.load(key):
            # A failure may have been the machine's. It matters where the other side has none.
            again = failed_only_in(cached, since[1]) if since else set()
            again.update(cached.report.left_out if self._options.all_tests else ())
            if unwatched := not_watched(cached.report, cached.used, cached.seen, watched):
                self._say("  the cache does not say which changed lines ran")
            if not (again := again | unwatched):
                self._say("  from the cache")
                return cached
            earlier, reused = cached, {record.id for record in cached.report.tests} - again
        elif since and not self._options.all_tests:
            earlier, reused = since[1], self._unreached(since, revision, invocation)
        reused = apart_from_the_rest(reused, earlier)
        result = self._run(revision, invocation, reused, watched)
        if reused and result.in_pytest:  # a new test, which those before it may have prepared for
            result = self._run(revision, invocation, set(), watched)
        if problem := result.problem or self._other_code(revision, result):
            return Run(problem=problem)
        run = self._joined(
            result, invocation, earlier, watched, is_same_revision=cached is not None
        )
        if not run.report.problems:
            run_cache.store(key, run)
        return run

    def log_of(self, revision: Revision) -> Path:
        (logs := self.repository.scratch / ".logs").mkdir(exist_ok=True)
        return logs / f"{'work-tree' if revision.modified else revision.commit[:10]}.log"

    def root_prefix(self, report: Report) -> str:
        """pytest's root as a path from the repository's."""
        roots = (self._from_root(f"{c.path}/") for c in report.code if c.name == "tests")
        return next(roots, "")

    def _run(
        self, revision: Revision, invocation: Invocation, leave_out: set[str], watched: Watched
    ) -> Result:
        log, timeout = self.log_of(revision), self._options.timeout
        return run_pytest(invocation, self._copy, leave_out, watched, log, timeout, self._say)

    def _unreached(self, since: Measured, revision: Revision, invocation: Invocation) -> set[str]:
        before, run = since
        if run.environment != invocation.digest or not run_cache.is_current(run):
            return set()
        return out_of_reach(run.used, self.repository.changes(before, revision)) - _failed(run)

    def _other_code(self, revision: Revision, result: Result) -> str | None:
        """Why the figures are not the revision's, if something else stood in for its code."""
        tracked, events = self.repository.files(revision), result.events.values()
        for file in sorted({file for event in events for file in event.files}):
            if (inside := self._paths.in_repository(file)) and inside.as_posix() in tracked:
                return (
                    f"{file} ran in place of the revision's own; take its folder off the path "
                    "that the tests set"
                )
        elsewhere = {name for event in events for name in event.installed}
        elsewhere |= {c.name for c in result.report.code if self._from_root(c.path) == c.path}
        for package in _packages(tracked):
            if package.name in elsewhere and not {"test", "tests"} & set(package.parts):
                return (
                    f"another copy of {package.name} ran in place of the revision's own; put "
                    f"{self.repository.root / package.parent} first in PYTHONPATH"
                )
        return None

    def _joined(
        self,
        result: Result,
        invocation: Invocation,
        earlier: Run,
        watched: Watched,
        *,
        is_same_revision: bool,
    ) -> Run:
        """A record of every test: the gate's, a bare one, or the earlier run's."""
        records = {record.id: record for record in result.report.tests}
        before = {record.id: record for record in earlier.report.tests}
        used, carried = {}, set()
        for test, event in result.events.items():
            if event.outcome is None:
                records[test], used[test] = before[test], earlier.used[test]
                carried.add(test)
                continue
            bare = TestRecord(id=test, outcome=event.outcome, body_passed=event.outcome == "passed")
            records[test] = replace(records.get(test, bare), reason=event.reason)
            used[test] = tuple(map(self._from_root, event.files))
        left_out = carried.intersection(earlier.report.left_out) if is_same_revision else carried
        report = replace(
            result.report,
            tests=tuple(records[test] for test in sorted(records)),
            left_out=tuple(sorted(left_out)),
            code=tuple(dict.fromkeys((*result.report.code, *earlier.report.code * bool(carried)))),
            notes=invocation.notes,
        )
        outside = {Path(file) for files in used.values() for file in files if file.startswith("/")}
        seen = seen_by_test(result.lines, watched, used, self._copy)
        return Run(
            report=report,
            used=used,
            seen=seen | {test: earlier.seen[test] for test in carried & earlier.seen.keys()},
            in_pytest=tuple(sorted(result.in_pytest | carried.intersection(earlier.in_pytest))),
            environment=invocation.digest,
            outside=run_cache.digests(outside),
        )

    def _from_root(self, file: str) -> str:
        return file.removeprefix(f"{self._copy}{os.sep}")


def failed_only_in(run: Run, other: Run) -> set[str]:
    return _failed(run) - _failed(other) if not other.problem else set()


def _failed(run: Run) -> set[str]:
    """By themselves, and in a way that the same code might not repeat."""
    return {
        record.id
        for record in run.report.tests
        if not has_run(record)
        and record.outcome not in ("skipped", "xfailed")
        and not why_not_simulated(record)
    }


def _packages(files: set[str]) -> list[PurePosixPath]:
    """The top-level ones, at any depth."""
    folders = {path.parent for path in map(PurePosixPath, files) if path.name == "__init__.py"}
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))
