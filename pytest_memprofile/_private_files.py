"""Folders that only this user can reach, for what is loaded or trusted later."""

import os
import stat
import tempfile
from pathlib import Path

from pytest_memprofile._errors import MemprofileError


def private_folder(path: Path) -> Path:
    """Create the folder, or check that nobody else could have put anything in it."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.stat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise MemprofileError(f"other users can write to {path}; remove it, or `chmod 700` it")
    return path


def user_temp_folder() -> Path:
    return private_folder(Path(tempfile.gettempdir()) / f"memprofile-{os.getuid()}")
