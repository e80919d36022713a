"""Folders that only this user can reach, for what is loaded or trusted later."""

import contextlib
import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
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


@contextlib.contextmanager
def run_folder(parent: str | None) -> Iterator[Path]:
    """A temporary folder that is removed even if this process is killed."""
    folder, pid = tempfile.mkdtemp(prefix="memprofile-", dir=parent), os.getpid()
    waiting, alive = os.pipe()
    # The shell reads until our end of the pipe closes. It is left an orphan, in a session of its
    # own, so that it is not among the test's children, nor killed with them.
    script = 'exec 3<&0; { read -r done <&3 || rm -rf -- "$1"; } &'
    with contextlib.suppress(OSError):  # without a shell, only a killed run leaves the folder
        subprocess.run(
            ["/bin/sh", "-c", script, "memprofile", folder],
            stdin=waiting,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.environ.get("PATH", os.defpath)},
            start_new_session=True,
            check=False,
        )
    os.close(waiting)
    try:
        yield Path(folder)
    finally:
        if os.getpid() == pid:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.write(alive, b"\n")
        os.close(alive)
