"""Markdown for a job summary or a pull-request comment."""

import re
from collections.abc import Iterable

from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.report import Report, TestRecord
from pytest_memprofile._printable import log_line, printable
from pytest_memprofile._reports.changed_lines import changed_lines_entries, changed_lines_headline
from pytest_memprofile._reports.differences import AT_LIMITS, DIFFERENCES, differences
from pytest_memprofile._reports.digest import (
    ADVICE,
    ADVISED_COMMAND,
    COLUMNS,
    Digest,
    Finding,
    Level,
    by_instance,
    columns_in_use,
    findings_of,
    plural,
    size_cell,
    verdict_lines,
)
from pytest_memprofile._reports.protected import protected

# A comment holds 65,536 characters and a job summary 1 MiB. The parts' shares, in bytes, add
# up to less than the first, so that one text suits both.
_DEVICES, _PROBLEMS, _IN_FULL, _IN_BRIEF, _TABLE, _REMARKS = 1000, 3000, 20500, 7000, 13000, 3000
_DIFFERENCES, _GAINS, _CODE = 5000, 4000, 1200
_CHANGED_LINES, _MAX_RANGES = 1800, 10
_LIMITS = 1500
_MAX_IN_FULL = 10
_MAX_NAME, _MAX_LINE, _MAX_LINES = 200, 400, 60

_MARKS: dict[Level, str] = {
    "error": "❌",
    "fail": "❌",
    "warn": "⚠️",
    "expected": "☑️",
    "known": "☑️",
    "pass": "✅",
    "not_measured": "⚪",
}


def render_markdown(report: Report) -> str:
    digest = Digest(report)
    devices = _bounded([_code(device) for device in digest.devices], _DEVICES, "device", ", ")
    problems = [f"- {_MARKS[level]} {_code(text, _MAX_LINE)}" for level, text in digest.obstacles]
    parts = [
        f"## {_MARKS[digest.level]} {digest.title}",
        _differences(digest),
        f"{digest.tally}.",
        f"Measured on {devices}." if devices else "",
        _bounded(problems, _PROBLEMS, "problem"),
        *_findings(digest.notable),
        _bounded(list(map(_gain, digest.gains)), _GAINS, "gain"),
        f"{ADVICE} `{ADVISED_COMMAND}`." if digest.needs_baselines else "",
        _changed_lines(report),
        _table(digest),
        _remarks(digest),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _differences(digest: Digest) -> str:
    """What each instance gained and lost against its baseline."""
    changed = differences(digest.tests)
    if not changed:
        compared = any(record.baselines for record in digest.tests)
        return "No instance's memory differs from its baseline." if compared else ""
    columns = [
        name for name in (*DIFFERENCES, AT_LIMITS) if any(name in each.cells for each in changed)
    ]
    rows = [
        _cells(
            [
                _mark(each.record, each.profile),
                *map(_cell, (each.record.id, each.profile.key)),
                *(each.cells.get(name, "").replace(" ", "&nbsp;") for name in columns),
                _cell(each.largest) if each.largest else "",
            ]
        )
        for each in changed
    ]
    header = _cells(["", "test", "instance", *columns, "largest change"])
    rule = _cells(["-"] * 3 + ["-:"] * len(columns) + ["-"])
    return f"{header}\n{rule}\n{_bounded(rows, _DIFFERENCES, 'instance')}"


def _changed_lines(report: Report) -> str:
    headline = changed_lines_headline(report)
    rows = [f"- {_code(each, _MAX_LINE)}" for each in changed_lines_entries(report, _MAX_RANGES)]
    listed = _bounded(rows, _CHANGED_LINES, "file")
    return _folded(headline, listed, shown=len(rows) <= 10) if rows else headline


def _gain(gain: Finding) -> str:
    return f"{_in_full([gain])}\n"


def _findings(findings: list[Finding]) -> list[str]:
    runs = by_instance(findings)
    blocks = _fitting(map(_in_full, runs[:_MAX_IN_FULL]), _IN_FULL)
    if rest := [finding for run in runs[len(blocks) :] for finding in run]:
        rows = [
            f"- {_heading(finding)}: {_code(verdict_lines(finding.verdict)[0], _MAX_LINE)}"
            for finding in rest
        ]
        blocks += [f"### {len(rest):,} more", _bounded(rows, _IN_BRIEF, "finding")]
    return blocks


def _heading(finding: Finding) -> str:
    names = filter(None, (finding.verdict.instance_key, finding.record.id))
    expected = f" ({finding.level})" if finding.level in ("expected", "known") else ""
    return f"{_MARKS[finding.level]} {' in '.join(map(_code, names))}{expected}"


def _in_full(run: list[Finding]) -> str:
    lines = [line for finding in run for line in verdict_lines(finding.verdict)]
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = ["  …"]
    text = "\n".join(log_line(_cut(line, _MAX_LINE)) for line in lines)
    fence = _fence(text, at_least=3)
    return f"### {_heading(run[0])}\n\n{fence}text\n{text}\n{fence}"


def _table(digest: Digest) -> str:
    if not digest.profiles:
        return ""
    columns = columns_in_use(digest.profiles)
    names = ["", "test", "instance", *(["device"] if len(digest.devices) > 1 else [])]
    rows = [
        _row(record, profile, columns, with_device="device" in names)
        for record in digest.tests
        for profile in record.instances
    ]
    header = _cells([*names, *columns]) + "\n" + _cells(["-"] * len(names) + ["-:"] * len(columns))
    table = f"{header}\n{_bounded(rows, _TABLE, 'instance')}"
    return _folded(plural(len(rows), "instance"), table, shown=len(rows) <= 10)


def _row(record: TestRecord, profile: Profile, columns: list[str], *, with_device: bool) -> str:
    names = [record.id, profile.key, *([profile.device] if with_device else [])]
    sizes = [size_cell(COLUMNS[name](profile)).replace(" ", "&nbsp;") for name in columns]
    return _cells([_mark(record, profile), *map(_cell, names), *sizes])


def _mark(record: TestRecord, profile: Profile) -> str:
    levels = (f.level for f in findings_of(record) if f.verdict.instance_key == profile.key)
    return _MARKS[next(levels, "not_measured")]


def _cell(text: str) -> str:
    # A table splits its rows at bare pipes, even inside a code span.
    return _code(text).replace("|", "\\|")


def _cells(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _remarks(digest: Digest) -> str:
    reasons = [
        f"- {_code(f'{check}: {reason}', _MAX_LINE)} ({plural(count, 'instance')})"
        for check, reason, count in digest.unmeasured
    ]
    notes = [f"- {_code(note, _MAX_LINE)} ({plural(n, 'instance')})" for note, n in digest.notes]
    notes = [*(f"- {_code(remark, _MAX_LINE)}" for remark in digest.remarks), *notes]
    code = [f"- {_code(each, _MAX_LINE)}" for each in digest.code]
    limits = [
        f"- {_code(text, _MAX_LINE)} ({plural(count, 'engine')})"
        for text, count in protected(digest.tests)
    ]
    parts = [
        _folded("What was protected", _bounded(limits, _LIMITS, "line"), shown=True)
        if limits
        else "",
        _folded("Code that ran", _bounded(code, _CODE, "package")) if code else "",
        _folded("Not measured", _bounded(reasons, _REMARKS, "reason")) if reasons else "",
        _folded("Notes", _bounded(notes, _REMARKS, "note"), shown=True) if notes else "",
    ]
    return "\n\n".join(filter(None, parts))


def _folded(summary: str, body: str, *, shown: bool = False) -> str:
    return (
        f"<details{' open' if shown else ''}><summary>{summary}</summary>\n\n{body}\n\n</details>"
    )


def _bounded(entries: list[str], room: int, noun: str, separator: str = "\n") -> str:
    kept = _fitting(entries, room)
    if rest := len(entries) - len(kept):
        more = f"and {plural(rest, f'more {noun}')}"
        kept.append(f"\n… {more}, in the HTML and JSON reports." if separator == "\n" else more)
    return separator.join(kept)


def _fitting(entries: Iterable[str], room: int) -> list[str]:
    kept = []
    for entry in entries:
        room -= len(entry.encode()) + 2
        if room < 0:
            break
        kept.append(entry)
    return kept


def _code(text: str, limit: int = _MAX_NAME) -> str:
    """A code span: the one place where GitHub makes no markup, link, mention or emoji of text."""
    text = _cut(printable(text), limit).replace("##[", "##\\[")
    fence = _fence(text, at_least=1)
    padded = not text or text[0] in "` " or text[-1] in "` "
    return f"{fence} {text} {fence}" if padded else f"{fence}{text}{fence}"


def _fence(text: str, *, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-(limit // 2) :]}"
