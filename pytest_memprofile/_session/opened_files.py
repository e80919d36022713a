"""Sees which files of a folder are opened, by any process and in any way."""

import os
from pathlib import Path

from inotify_simple import INotify, flags

from pytest_memprofile._data.trace import UNKNOWN_FILE


class OpenedFiles:
    def __init__(self, root: str) -> None:
        self._folders: dict[int, str] = {}
        try:
            self._kernel = INotify()
            for folder, inner, _ in os.walk(root):
                inner[:] = [name for name in inner if name != ".git"]
                self._folders[self._kernel.add_watch(folder, flags.OPEN)] = folder
        except OSError:  # the user's limit on watches
            self._kernel = None

    def take(self) -> set[str]:
        """Those since the last call."""
        if self._kernel is None:
            return {UNKNOWN_FILE}
        files = set()
        for event in self._kernel.read(timeout=0):
            if event.mask & flags.Q_OVERFLOW:
                files.add(UNKNOWN_FILE)
            elif event.mask & flags.OPEN and not event.mask & flags.ISDIR:
                files.add(_source_of(Path(self._folders[event.wd], event.name)))
        return files


def _source_of(file: Path) -> str:
    """Python opens a module's bytecode in its place."""
    if file.parent.name == "__pycache__":
        return str(file.parent.with_name(f"{file.name.partition('.')[0]}.py"))
    return str(file)
