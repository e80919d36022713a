"""The folder and the commit of the tests, and of each package that an instance ran."""

import contextlib
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from pytest_memprofile._data.report import Code, TestRecord

_COMMIT = "# branch.oid "


def code_that_ran(root: Path, records: Iterable[TestRecord]) -> tuple[Code, ...]:
    profiles = (profile for record in records for profile in record.instances)
    packages = sorted({package for profile in profiles for package in profile.code.items()})
    return tuple(_with_commit(name, path) for name, path in (("tests", str(root)), *packages))


def _with_commit(name: str, folder: str) -> Code:
    lines: list[str] = []
    if (
        f"-packages{os.sep}" not in folder
    ):  # an environment may lie in a clone, and is no part of it
        status = ("status", "--porcelain=v2", "--branch", "--untracked-files=no", ".")
        with contextlib.suppress(OSError, subprocess.SubprocessError):  # no git, or no clone
            command = ("git", "--no-optional-locks", "-C", folder, *status)
            said = subprocess.run(command, capture_output=True, check=True, timeout=30).stdout
            lines = os.fsdecode(said).splitlines()
    commit = next((line.removeprefix(_COMMIT) for line in lines if line.startswith(_COMMIT)), None)
    modified = any(not line.startswith("#") for line in lines)
    return Code(name, folder, None if commit == "(initial)" else commit, modified)
