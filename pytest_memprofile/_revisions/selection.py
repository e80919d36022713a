"""Which tests need not run again, from the files and the processes that each one used."""

from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

from pytest_memprofile._data.trace import UNKNOWN_FILE
from pytest_memprofile._revisions.git import Changes
from pytest_memprofile._revisions.run_cache import Run


def out_of_reach(used: Mapping[str, Collection[str]], changes: Changes) -> set[str]:
    """`used` has each test's files, from the repository's root. When in doubt, it is reached."""
    changed = changes.edited | changes.added | changes.deleted
    if not all(_is_understood(PurePosixPath(path)) for path in changed):
        return set()
    # Code may look for what a folder holds, as a registry or a guarded import does.
    beside = {
        (folder, path.suffix)
        for path in map(PurePosixPath, changes.added | changes.deleted)
        for folder in path.parents[: 2 if path.name == "__init__.py" else 1]
    }

    def is_reached(file: str) -> bool:
        path = PurePosixPath(file)
        return file == UNKNOWN_FILE or file in changed or (path.parent, path.suffix) in beside

    return {test for test, files in used.items() if files and not any(map(is_reached, files))}


def apart_from_the_rest(tests: set[str], run: Run) -> set[str]:
    """Those that share no process with a test which runs again.

    In one process the first test pays for what later ones find cached, so they go together.
    """
    processes = {r.id: {profile.pid for profile in r.instances} for r in run.report.tests}
    while True:
        again = processes.keys() - tests
        if again.intersection(run.in_pytest):
            return set()
        busy = {pid for test in again for pid in processes[test]}
        if not (joined := {test for test in tests if processes[test] & busy}):
            return tests
        tests = tests - joined


def _is_understood(path: PurePosixPath) -> bool:
    """Anything may depend on a setting or a conftest, or look for a data file."""
    if path.suffix == ".py":
        return path.name not in ("conftest.py", "sitecustomize.py")
    return path.suffix in (".md", ".rst") or path.parts[0] == "docs"
