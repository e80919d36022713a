"""The words for a change's lines that no gated engine ran."""

from pytest_memprofile._data.report import LineGap, LineGapCause, Report
from pytest_memprofile._printable import printable
from pytest_memprofile._reports.digest import plural

_NOT_RUN: dict[LineGapCause, str] = {
    "not_run": "",
    "not_imported": " (no gated test imported the file)",
}
_NOT_KNOWN: dict[LineGapCause, str] = {
    "kernel": "a kernel, which Python does not run",
    "compiled": "they may have run as compiled code",
    "not_watched": "the file was not loaded by a plain import",
    "not_parsed": "the file could not be parsed",
    "not_python": "not Python",
}


def changed_lines_headline(report: Report) -> str:
    """Empty if there is nothing to say."""
    if not (changed := report.changed_lines):
        return ""
    missed = sum(gap.count for gap in changed.gaps if gap.cause in _NOT_RUN)
    unknown = sum(gap.count for gap in changed.gaps) - missed
    files = sum(not gap.count for gap in changed.gaps)
    total = plural(changed.total, "changed line")
    if changed.total and not missed and not unknown:
        parts = [f"{changed.total:,} of {total} ran in a gated engine"]
    else:
        parts = [f"{missed:,} of {total} ran in no gated engine"] if changed.total else []
    doubts = [plural(unknown, "line")] if unknown else []
    doubts += [f"the code in {plural(files, 'changed file')}"] if files else []
    parts += [f"it is not known whether {' and '.join(doubts)} ran"] if doubts else []
    return "; ".join(parts)


def changed_lines_entries(report: Report, most_ranges: int | None = None) -> list[str]:
    """One for each file and cause. Those known not to have run come first, the largest leading."""
    gaps = report.changed_lines.gaps if report.changed_lines else ()
    ordered = sorted(gaps, key=lambda gap: (gap.cause not in _NOT_RUN, -gap.count, gap.path))
    return [_entry(gap, most_ranges) for gap in ordered]


def _entry(gap: LineGap, most_ranges: int | None) -> str:
    ranges = [str(a) if a == b else f"{a}-{b}" for a, b in gap.ranges[:most_ranges]]
    if rest := len(gap.ranges) - len(ranges):
        ranges.append(f"and {plural(rest, 'more range')}")
    why = _NOT_RUN[gap.cause] if gap.cause in _NOT_RUN else f" (not known: {_NOT_KNOWN[gap.cause]})"
    return f"{printable(gap.path)}{':' if ranges else ''}{', '.join(ranges)}{why}"
