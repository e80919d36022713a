"""Reports as files. JSON holds the whole record, and every other kind can be drawn from it."""

import json
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from pytest_memprofile._data.report import REPORT_FORMAT, Report
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._data.upgrade import with_todays_devices
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._reports.html import render_html
from pytest_memprofile._reports.markdown import render_markdown
from pytest_memprofile._stored_files import (
    encode,
    read_document,
    within_memory,
    write_atomically,
    writing,
)

ReportKind = Literal["json", "html", "markdown"]

MAX_BYTES = 512 * MiB


def _render_json(report: Report) -> str:
    return json.dumps(msgspec.to_builtins(report), indent=1, ensure_ascii=False) + "\n"


_KINDS: dict[ReportKind, tuple[str, Callable[[Report], str]]] = {
    "json": (".json", _render_json),
    "html": (".html", render_html),
    "markdown": (".md", render_markdown),
}


def render(report: Report, kind: ReportKind) -> str:
    return _KINDS[kind][1](report)


def write_report(report: Report, kind: ReportKind, target: str) -> Path:
    """Write to a file, or to a new file in a folder: one that exists, or ends with a slash."""
    with within_memory(f"writing {target}"):
        path, data = Path(target), encode(render(report, kind))
    with writing(path):
        if target.endswith(os.sep) or path.is_dir():
            stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
            path /= f"memprofile-{stamp}-{secrets.token_hex(4)}{_KINDS[kind][0]}"
        if path.is_symlink() or (path.exists() and not path.is_file()):
            path.write_bytes(data)  # /dev/stdout or a pipe, which must not be replaced
        else:
            write_atomically({path: data})
    return path


def read_report(path: Path | str) -> Report:
    document = read_document(
        Path(path), kind="report", newest_format=REPORT_FORMAT, max_bytes=MAX_BYTES
    )
    if not isinstance(document.get("tests"), list):
        raise MemprofileError(
            f'{path} is not a memprofile report: it has no "tests" list; '
            "write one with --memprofile-json"
        )
    try:
        with within_memory(f"reading {path}"):
            return with_todays_devices(msgspec.convert(document, Report))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise MemprofileError(f"{path} is not a valid memprofile report: {error}") from None
