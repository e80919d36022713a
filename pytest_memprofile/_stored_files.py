"""Careful reading and atomic writing of the JSON files that people keep, edit and download."""

import contextlib
import json
import math
import os
import re
import secrets
import stat
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._errors import MemprofileError

DRAFT_SUFFIX = ".memprofile-draft"

_CONFLICT = re.compile(rb"^(?:<{7}|>{7})", re.MULTILINE)


def read_document(path: Path, *, kind: str, newest_format: int, max_bytes: int) -> dict[str, Any]:
    """Read a JSON object that has a "format" number. Every error names the file."""
    try:
        with within_memory(f"reading {path}"):
            document = _parse(_read(path, max_bytes))
        _check_format(document, kind, newest_format)
    except OSError as error:
        raise MemprofileError(f"cannot read {path}: {error.strerror}") from error
    except MemprofileError as error:
        raise MemprofileError(f"{path} {error}") from None
    return dict(document)


@contextlib.contextmanager
def within_memory(doing: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # or there may be no room for the message
        raise MemprofileError(
            f"ran out of memory while {doing}; allow the process more, or split the tests up"
        ) from None


def _read(path: Path, max_bytes: int) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise MemprofileError("is not a regular file")
    if status.st_size > max_bytes:
        size, limit = format_size(status.st_size), format_size(max_bytes)
        raise MemprofileError(f"is {size}, and the limit is {limit}; split its tests up")
    return path.read_bytes()


def _parse(data: bytes) -> Any:
    try:
        return json.loads(
            data,
            object_pairs_hook=_without_duplicates,
            parse_int=_integer,
            parse_float=_real,
            parse_constant=_real,
        )
    except (ValueError, RecursionError) as error:
        if conflict := _CONFLICT.search(data):
            line = data.count(b"\n", 0, conflict.start()) + 1
            raise MemprofileError(
                f"holds a merge conflict (line {line}); keep either side, then record it again"
            ) from None
        raise MemprofileError(f"is not valid JSON ({error}); mend, restore or delete it") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise MemprofileError(f"has the key {key!r} twice in one object; keep one")
    return members


def _integer(digits: str) -> int:
    if len(digits) > 20:
        raise MemprofileError(f"holds the number {digits[:20]}..., which is too large")
    return int(digits)


def _real(digits: str) -> float:
    number = float(digits)
    if not math.isfinite(number) or abs(number) >= 1e20:
        raise MemprofileError(f"holds {digits[:20]}, which is not a usable number")
    return number


def _check_format(document: object, kind: str, newest: int) -> None:
    number = document.get("format") if isinstance(document, dict) else None
    if type(number) is not int or number < 1:
        raise MemprofileError(f'is not a memprofile {kind}: it needs "format": {newest}')
    if number > newest:
        raise MemprofileError(
            f"has format {number}, and this release reads up to {newest}; upgrade pytest-memprofile"
        )


def encode(text: str) -> bytes:
    # A lone surrogate, as in a file name that is not UTF-8, becomes its JSON escape.
    return text.encode(errors="backslashreplace")


def write_atomically(files: Mapping[Path, bytes]) -> None:
    """Replace each file whole. None is touched until all are on disk, so a full disk harms none."""
    drafts = {path: path.with_name(f".{secrets.token_hex(6)}{DRAFT_SUFFIX}") for path in files}
    try:
        for path, draft in drafts.items():
            with writing(path):
                _write_draft(draft, files[path], replaces=path)
        for path, draft in drafts.items():
            with writing(path):
                draft.replace(path)
    except BaseException:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()
        raise


def _write_draft(draft: Path, data: bytes, *, replaces: Path) -> None:
    draft.parent.mkdir(parents=True, exist_ok=True)
    with draft.open("xb") as file:
        with contextlib.suppress(FileNotFoundError):
            os.fchmod(file.fileno(), stat.S_IMODE(replaces.stat().st_mode))
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise MemprofileError(
            f"cannot write {path}: {error.strerror}; "
            "check that its folder is writable and that its disk has room"
        ) from error
