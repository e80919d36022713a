"""Lists the Python files that each process of a run loads; of an installed package, one."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pytest_memprofile._line_log import marks
from pytest_memprofile._patching import Function, wrapping

FOLDER_VARIABLE = "MEMPROFILE_IMPORT_LOG"

# Python's files, and this plugin's.
_OWN = (f"{Path(os.__file__).parent}{os.sep}", f"{Path(__file__).parent}{os.sep}")
_PACKAGE = re.compile(r"-packages/(\w+)/__init__\.py$")
_loaded: list[str] = []


def start() -> None:
    if os.environ.get(FOLDER_VARIABLE) and not _loaded:
        _loaded.append("")
        marks.start()
        _log_source.apply()
        log(word for word in sys.orig_argv if word.endswith(".py"))  # the script, if it is one
        # A fork may outlive the process that loaded its code.
        os.register_at_fork(after_in_child=lambda: _append(_loaded))


def log(files: Iterable[str]) -> None:
    if paths := [os.path.realpath(file) for file in files if _is_listed(file)]:
        _loaded.extend(paths)
        marks.note_loaded(paths)
        _append(paths)


def installed_package(file: str) -> str | None:
    found = _PACKAGE.search(file)
    return found and found[1]


def _is_listed(file: str) -> bool:
    return bool(installed_package(file)) if "-packages/" in file else not file.startswith(_OWN)


def take(folder: Path) -> set[str]:
    """What the living processes have loaded, and those that ended since the last call."""
    files: set[str] = set()
    for each in folder.iterdir():
        has_ended = not Path("/proc", each.name).exists()
        files.update(os.fsdecode(each.read_bytes()).split("\0"))
        if has_ended:
            each.unlink()
    return files - {""}


@wrapping("importlib.machinery", "SourceFileLoader.get_code")
def _log_source(get_code: Function, loader: Any, name: str) -> Any:
    marked = marks.code_of(loader)
    log([os.fspath(loader.path)])
    return marked or get_code(loader, name)


def _append(paths: list[str]) -> None:
    # The folder is gone if this process has outlived the run.
    with (
        contextlib.suppress(KeyError, FileNotFoundError),
        Path(os.environ[FOLDER_VARIABLE], str(os.getpid())).open("ab") as file,
    ):
        file.write(os.fsencode("".join(f"{path}\0" for path in paths)))
