"""Where a module's file lives: tests/test_x.py has tests/test_x.json in the baselines folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from pytest_memprofile._errors import MemprofileError


def split_id(test_id: str) -> tuple[str, str]:
    """The module's path, and the test's name within it."""
    module, _, test = test_id.partition("::")
    return module, test


def is_under_root(module: str) -> bool:
    # Ids also come from downloaded reports, so they may be anything.
    return module.isprintable() and not {"", ".", ".."} & set(module.split("/"))


def file_of(folder: Path, module: str) -> Path:
    if not is_under_root(module):
        raise MemprofileError(
            f"the test module {module!r} is not a path under pytest's root, so it has no place "
            f"in {folder}; give pytest a --rootdir that holds it"
        )
    file = folder / f"{module.removesuffix('.py')}.json"
    if not Path(os.path.realpath(file)).is_relative_to(os.path.realpath(folder)):
        raise MemprofileError(f"{file} leads out of {folder} through a link; remove the link")
    return file


def stored_modules(folder: Path) -> Iterator[tuple[str, str]]:
    """For each file, the two modules that it could belong to: a Python one, or any other."""
    for file in sorted(folder.rglob("*.json")):
        stem = file.relative_to(folder).as_posix().removesuffix(".json")
        yield f"{stem}.py", stem
