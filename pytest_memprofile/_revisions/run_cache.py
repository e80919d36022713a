"""Finished runs, kept under a key of all that could change their figures."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pytest_memprofile._compiler import cache_folder
from pytest_memprofile._data.report import Report
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._revisions.lines_run import Seen
from pytest_memprofile._stored_files import write_atomically

# These differ from one job or shell to the next. A test may read any other variable.
_VOLATILE = re.compile(
    r"(GITHUB|RUNNER|ACTIONS|MEMPROFILE_ACTION|SSH|XDG_SESSION|SYSTEMD|VSCODE|PYTEST_CURRENT)_\w+"
    r"|(TERM|TMUX|MAKE|Image)\w*|MFLAGS|PWD|OLDPWD|SHLVL|_|HOSTNAME|COLUMNS|LINES|DISPLAY"
    r"|WINDOWID|INVOCATION_ID|JOURNAL_STREAM|MEMORY_PRESSURE_WATCH|NO_COLOR"
)
_LARGEST_READ = 4 * MiB  # weights go by their size
_SKIPPED_FOLDERS = re.compile(r"\..*|__pycache__")


@dataclass(frozen=True)
class Run:
    """One revision's tests. The report has a record of each, measured or not."""

    report: Report = field(default_factory=Report)
    problem: str | None = None  # why no test ran
    used: dict[str, tuple[str, ...]] = field(default_factory=dict)  # files, by test
    seen: dict[str, dict[str, Seen]] = field(default_factory=dict)  # lines, by test and file
    in_pytest: tuple[str, ...] = ()  # the tests with an instance in pytest's own process
    environment: str = ""  # all but the revision that the figures depend on
    outside: dict[str, str] = field(default_factory=dict)  # digests of other files that ran


def load(key: str) -> Run | None:
    try:
        run = msgspec.json.decode(_file_of(key).read_bytes(), type=Run)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return run if is_current(run) else None


def store(key: str, run: Run) -> None:
    write_atomically({_file_of(key): msgspec.json.encode(run)})


def is_current(run: Run) -> bool:
    """A file that is gone does not count: the run may have written it."""
    return digests(map(Path, run.outside)).items() <= run.outside.items()


def digests(files: Iterable[Path]) -> dict[str, str]:
    return {str(file): _digest(file) for file in files if file.is_file()}


def files_under(path: Path) -> Iterable[Path]:
    if not path.is_dir():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not _SKIPPED_FOLDERS.fullmatch(name))
        yield from (Path(folder, name) for name in sorted(names))


def lasting_variables(env: Mapping[str, str]) -> list[tuple[str, str]]:
    return sorted(item for item in env.items() if not _VOLATILE.fullmatch(item[0]))


def _digest(file: Path) -> str:
    size = file.stat().st_size
    is_read = size <= _LARGEST_READ or file.suffix == ".so"
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16] if is_read else str(size)


def _file_of(key: str) -> Path:
    return cache_folder() / "runs" / f"{key}.json"
