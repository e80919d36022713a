"""Runs git and uv, and turns their failures into errors that name the cause."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from uv import find_uv_bin

from pytest_memprofile._compiler import cache_folder
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._errors import MemprofileError

FULL_DISK = (
    "the disk is full; free some room, or point MEMPROFILE_CACHE_DIR, UV_CACHE_DIR and TMPDIR "
    "at a larger disk"
)

_LINES_SHOWN = 12
_NO_ROOM = re.compile(r"No space left on device|Disk quota exceeded|Out of diskspace")
_NO_NETWORK = re.compile(
    r"dns error|tcp connect error|Connection refused|[Nn]etwork (is unreachable|was disabled|"
    r"connectivity is disabled)|operation timed out|Could not resolve host"
)


class ProgramError(MemprofileError):
    """A program failed for a reason of its own, which another input might not have."""


def run_program(
    *command: str | Path,
    doing: str,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    """What it printed. `doing` completes "could not ..."."""
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except FileNotFoundError:
        raise MemprofileError(f"could not {doing}: {command[0]} is not installed") from None
    if done.returncode == 0:
        return os.fsdecode(done.stdout)
    said = done.stderr.decode(errors="replace").strip()
    refuse_full_disk(said, doing)
    last = last_lines(said)
    if _NO_NETWORK.search(said):
        raise MemprofileError(
            f"could not {doing}: the network cannot be reached; connect, or name a mirror of the "
            f"package index in UV_DEFAULT_INDEX\n{last}"
        )
    raise ProgramError(f"could not {doing}:\n{last}")


def run_uv(*words: str | Path, doing: str) -> None:
    # From the cache, so that a project's own uv settings play no part.
    run_program(find_uv_bin(), "--quiet", *words, cwd=cache_folder(), doing=doing)


def refuse_full_disk(said: str, doing: str) -> None:
    """Not every program says why it could not write."""
    if _NO_ROOM.search(said) or shutil.disk_usage(cache_folder()).free < MiB:
        raise MemprofileError(f"could not {doing}: {FULL_DISK}")


def last_lines(said: str) -> str:
    return "\n".join(f"  {line}" for line in said.strip().splitlines()[-_LINES_SHOWN:])
