"""`memprofile merge-driver`: what git runs to merge a baseline file, and its installation."""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from pytest_memprofile._baselines.conflict_text import (
    REMEDY,
    between_markers,
    describe_conflict,
    render_conflicts,
)
from pytest_memprofile._baselines.file_format import Entries, read_entries, render_entries
from pytest_memprofile._baselines.merging import merge_entries
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._printable import log_line
from pytest_memprofile._stored_files import write_atomically

_ROLES = ("the common ancestor", "our side", "their side")


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "merge-driver",
        help="have git merge baselines by their figures",
        usage="%(prog)s --install [--baselines DIR]\n       %(prog)s BASE OURS THEIRS [PATH]",
        description="Merge three versions of a baseline file into OURS, as git asks. Exits with 1 "
        "if it left a conflict there. Needs no device and no torch.",
    )
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        metavar="BASE OURS THEIRS [PATH]",
        help="git's %%O %%A %%B %%P",
    )
    parser.add_argument(
        "--install", action="store_true", help="write .gitattributes and this clone's git config"
    )
    parser.add_argument(
        "--baselines",
        metavar="DIR",
        type=Path,
        help="the folder to install for (default: baselines)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.install:
        if args.files:
            raise MemprofileError("--install takes no files; name the folder with --baselines DIR")
        return _install(args.baselines or Path("baselines"))
    if args.baselines:
        raise MemprofileError("--baselines only says where; add --install")
    if len(args.files) not in (3, 4):
        raise MemprofileError("give BASE OURS THEIRS [PATH], or --install to have git do so")
    return _merge(args.files[:3], args.files[3] if len(args.files) == 4 else args.files[1])


def _merge(files: list[Path], path: Path) -> int:
    texts = list(map(_contents, files))
    versions: list[Entries] = []
    for role, file, text in zip(_ROLES, files, texts, strict=True):
        try:
            # The ancestor of a file that both sides added is empty.
            versions.append(read_entries(file) if text or role != _ROLES[0] else {})
        except MemprofileError as error:
            return _merge_unreadable(files, texts, path, str(error).replace(str(file), role))
    merged = merge_entries(*versions)
    if not merged.conflicts:
        write_atomically({files[1]: render_entries(merged.ours, path)})
        return 0
    write_atomically({files[1]: render_conflicts(merged, path)})
    return _conflict(path, [describe_conflict(*conflict) for conflict in merged.conflicts.items()])


def _merge_unreadable(files: list[Path], texts: list[bytes], path: Path, reason: str) -> int:
    plain = [text.replace(b"\0", b"") for text in texts]  # it may be UTF-16
    if not any(b'"format"' in text and b'"tests"' in text for text in plain):
        # Another tool's file in the same folder, which merges as it would without this driver.
        base, ours, theirs = (str(file.absolute()) for file in files)
        labels = ("-L", "ours", "-L", "base", "-L", "theirs")
        return 1 if _git("merge-file", *labels, ours, base, theirs).returncode else 0
    # Git keeps OURS as it finds it, and with no markers their side would be lost unnoticed.
    write_atomically({files[1]: between_markers(texts[1], texts[2], log_line(reason))})
    return _conflict(path, [reason])


def _conflict(path: Path, reasons: list[str]) -> int:
    for line in (f"memprofile: cannot merge all of {path}", *(f"  {r}" for r in reasons)):
        print(log_line(line), file=sys.stderr)
    print(f"  To resolve each conflict, {REMEDY}.", file=sys.stderr)
    return 1


def _install(folder: Path) -> int:
    found = _git("rev-parse", "--show-toplevel")
    if found.returncode:
        raise MemprofileError(f"run --install in a git work tree; git said: {found.stderr.strip()}")
    top = Path(found.stdout.removesuffix("\n")).resolve()
    if not folder.resolve().is_relative_to(top) or folder.resolve() == top:
        raise MemprofileError(f"{folder} is not a folder inside {top}; name one with --baselines")
    for key, value in (("name", "pytest-memprofile baselines"), ("driver", _command())):
        done = _git("config", "--local", "--replace-all", f"merge.memprofile.{key}", value)
        if done.returncode:
            raise MemprofileError(f"cannot write this clone's git config: {done.stderr.strip()}")
    print("This clone now merges baselines with memprofile.")
    file, line = top / ".gitattributes", _attribute(folder.resolve().relative_to(top))
    text = _contents(file) if file.exists() else b""
    if os.fsencode(line) not in map(bytes.strip, text.splitlines()):
        newline = b"\r\n" if b"\r\n" in text else b"\n"
        text += newline if text and not text.endswith(b"\n") else b""
        write_atomically({file: text + os.fsencode(line) + newline})
        print(log_line(f"Added to {file}, which you should commit: {line}"))
    if not folder.is_dir():
        print(log_line(f"{folder} does not exist yet. If they are elsewhere, add --baselines DIR."))
    return 0


def _command() -> str:
    """By its whole path, since git may run where this environment is not active."""
    script = Path(sysconfig.get_path("scripts"), "memprofile")
    words = [str(script)] if script.exists() else [sys.executable, "-m", __package__]
    return shlex.join(words).replace("%", "%%") + " merge-driver -- %O %A %B %P"


def _attribute(folder: Path) -> str:
    pattern = "/" + re.sub(r"([*?\[\\])", r"\\\1", folder.as_posix()) + "/**/*.json"
    quoted = json.dumps(pattern, ensure_ascii=False) if re.search(r"\s", pattern) else pattern
    return f"{quoted} merge=memprofile"


def _contents(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise MemprofileError(f"cannot read {file}: {error.strerror}") from None


def _git(*arguments: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["git", *arguments],
            capture_output=True,
            text=True,
            errors="surrogateescape",
            check=False,
        )
    except OSError as error:
        raise MemprofileError(f"cannot run git: {error.strerror}; install it") from None
