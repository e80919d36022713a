"""Which tests a change can reach, from the files that each one loaded before it."""

import functools
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from pytest_memprofile._revisions.git import Changes


def out_of_reach(loaded: Mapping[str, Collection[str]], changes: Changes, root: Path) -> set[str]:
    """`loaded` has each test's files, from `root` or absolute. When in doubt, a test is reached."""
    changed = [PurePosixPath(path) for path in changes.edited | changes.added | changes.deleted]
    if not all(map(_is_understood, changed)):
        return set()
    # Code may look for what a folder holds, as a registry or a guarded import does.
    folders = {
        folder
        for path in map(PurePosixPath, changes.added | changes.deleted)
        if path.suffix == ".py"
        for folder in path.parents[: 2 if path.name == "__init__.py" else 1]
    }
    paths, names = set(map(str, changed)), {path.name.encode() for path in changed}

    @functools.cache
    def is_reached(file: str) -> bool:
        if file in paths or PurePosixPath(file).parent in folders:
            return True
        try:
            source = (root / file).read_bytes()
        except OSError:
            return False  # a temporary file, which one of the others wrote
        return any(name in source for name in names)  # it may read or run that file by name

    return {test for test, files in loaded.items() if files and not any(map(is_reached, files))}


def _is_understood(path: PurePosixPath) -> bool:
    """Anything may depend on a setting, a data file or a conftest."""
    if path.suffix == ".py":
        return path.name not in ("conftest.py", "sitecustomize.py")
    return path.suffix in (".md", ".rst") or path.parts[0] == "docs"
