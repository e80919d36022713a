"""What each test of a run did with the changed lines, and which of them no gated test ran."""

import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_memprofile._data.report import (
    ChangedLines,
    LineGap,
    LineGapCause,
    Report,
    late_verdicts,
)
from pytest_memprofile._line_log.marks import IMPORTED, LOADED_UNMARKED, OLD_GRAPH
from pytest_memprofile._revisions.changed_files import ChangedFile
from pytest_memprofile._revisions.line_tracer import LinesEvent

Watched = Mapping[str, Sequence[int]]  # lines, by path from the repository's root


@dataclass(frozen=True)
class Seen:
    """One test and one file. It holds for any revision in which the test's files are the same."""

    watched: frozenset[int] = frozenset()
    ran: frozenset[int] = frozenset()  # with the slots that are no line, such as IMPORTED
    traced: frozenset[int] = frozenset()  # into a graph, by any test of that run


SeenByTest = Mapping[str, Mapping[str, Seen]]
Used = Mapping[str, Collection[str]]


def seen_by_test(
    events: Sequence[LinesEvent], watched: Watched, used: Used, copy: Path
) -> dict[str, dict[str, Seen]]:
    seen: dict[str, dict[str, Seen]] = {event.test: {} for event in events}
    for path, lines in watched.items():
        real = os.path.realpath(copy / path)
        traced = frozenset(line for e in events for file, line in e.traced if file == real)
        for event in events:
            ran = {line for file, line in event.ran if file == real}
            is_used = path in used.get(event.test, ())
            # A file that is read, and is in no package, may be a script for `exec` or runpy.
            if is_used and not ran and not (copy / path).with_name("__init__.py").exists():
                ran.add(LOADED_UNMARKED)
            if is_used or ran - {OLD_GRAPH}:
                earlier = seen[event.test].get(path, Seen())  # `--dist each` repeats a test
                seen[event.test][path] = Seen(frozenset(lines), earlier.ran | ran, traced)
    return seen


def not_watched(report: Report, used: Used, seen: SeenByTest, watched: Watched) -> set[str]:
    """The gated tests that used a file in which other lines were watched, or none."""
    return {
        test
        for test in _gated(report)
        for path, lines in watched.items()
        if path in used.get(test, ()) or path in seen.get(test, {})
        if not seen.get(test, {}).get(path, Seen()).watched.issuperset(lines)
    }


def changed_lines(
    files: Sequence[ChangedFile], report: Report, used: Used, seen: SeenByTest
) -> ChangedLines:
    gaps: list[LineGap] = []
    gated = _gated(report)
    for file in files:
        # Of a test that left no word of its files, nothing is known.
        users = [
            seen.get(test, {}).get(file.path, Seen())
            for test in gated
            if file.path in used.get(test, [file.path]) or file.path in seen.get(test, {})
        ]
        gaps += _gaps(file, users)
    return ChangedLines(sum(len(file.lines) for file in files), tuple(gaps))


def _gated(report: Report) -> set[str]:
    return {record.id for record in report.tests if record.instances or late_verdicts(record)}


def _gaps(file: ChangedFile, users: Sequence[Seen]) -> Iterator[LineGap]:
    if not (file.is_python and file.is_parsed):
        yield LineGap(file.path, "not_parsed" if file.is_python else "not_python")
    causes = {line: _cause(file, line, users) for line in file.lines}
    runs: dict[LineGapCause, list[list[int]]] = {}
    for cause, lines in itertools.groupby(file.all_lines, causes.get):
        if cause:
            runs.setdefault(cause, []).append(list(lines))
    for cause, each in runs.items():
        ranges = tuple((lines[0], lines[-1]) for lines in each)
        yield LineGap(file.path, cause, sum(map(len, each)), ranges)


def _cause(file: ChangedFile, line: int, users: Sequence[Seen]) -> LineGapCause | None:
    if any(line in user.ran for user in users):
        return None
    if any(line not in user.watched or LOADED_UNMARKED in user.ran for user in users):
        return "not_watched"
    importers = [user for user in users if IMPORTED in user.ran]
    if not importers:
        return "not_imported"
    if line in file.in_kernels:
        return "kernel"
    is_compiled = any(line in user.traced or OLD_GRAPH in user.ran for user in importers)
    return "compiled" if is_compiled and line in file.in_functions else "not_run"
