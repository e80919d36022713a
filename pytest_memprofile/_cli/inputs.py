"""Finds saved reports, and joins them into one."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from pytest_memprofile._data.report import Report, TestRecord
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._reports import read_report

_Item = TypeVar("_Item")


def read_all(paths: Iterable[str], *, output: str | None = None) -> Report:
    """Join the named reports and those under the named folders, save an earlier `output`."""
    files = {os.path.realpath(file): file for path in paths for file in _files(Path(path), output)}
    return join([read_report(file) for file in files.values()])


def _files(path: Path, output: str | None) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    skipped = output and os.path.realpath(output)
    found = [
        file
        for file in sorted(path.rglob("*.json"))
        # Archives made on macOS hold a "._" twin of every file.
        if not file.is_dir() and not file.name.startswith(".") and os.path.realpath(file) != skipped
    ]
    if not found:
        raise MemprofileError(f"{path} holds no .json report; write one with --memprofile-json")
    yield from found


def join(reports: Sequence[Report]) -> Report:
    """The same whatever their order. Two runs of one test are both kept, unless they are equal."""
    runs: dict[str, list[TestRecord]] = {}
    for report in reports:
        for record in report.tests:
            if record not in runs.setdefault(record.id, []):
                runs[record.id].append(record)
    # Lines that one comparison did not run, another may have.
    lines = {report.changed_lines for report in reports if report.changed_lines}
    return Report(
        report_only=all(report.report_only for report in reports),
        problems=tuple(sorted({problem for report in reports for problem in report.problems})),
        code=_each_once(report.code for report in reports),
        uncompared=_each_once(report.uncompared for report in reports),
        left_out=_each_once(report.left_out for report in reports),
        changed_lines=lines.pop() if len(lines) == 1 else None,
        notes=_each_once(report.notes for report in reports),
        tests=tuple(record for _, same in sorted(runs.items()) for record in _in_order(same)),
    )


def _each_once(groups: Iterable[tuple[_Item, ...]]) -> tuple[_Item, ...]:
    return tuple(dict.fromkeys(item for group in sorted(groups, key=repr) for item in group))


def _in_order(records: list[TestRecord]) -> list[TestRecord]:
    return sorted(records, key=repr) if len(records) > 1 else records
