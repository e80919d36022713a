"""The summary at the end of a run, and the text of a failure."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sized

from pytest_memprofile._data.report import WORST_FIRST, Report, TestRecord, Verdict
from pytest_memprofile._printable import log_line, printable
from pytest_memprofile._reports.changed_lines import changed_lines_entries, changed_lines_headline
from pytest_memprofile._reports.digest import (
    COLUMNS,
    Digest,
    Level,
    by_instance,
    columns_in_use,
    engine_figures,
    one_for_each_cause,
    plural,
    size_cell,
    verdict_lines,
)
from pytest_memprofile._reports.protected import protected

Markup = dict[str, bool]
Line = tuple[str, Markup]

# How many entries each part lists, plainly and under -v.
_LIMIT, _VERBOSE_LIMIT = 15, 300

_COLOURS: dict[Level, Markup] = {
    "error": {"red": True},
    "fail": {"red": True},
    "warn": {"yellow": True},
    "expected": {"yellow": True},
    "known": {"yellow": True},
    "pass": {"green": True},
    "not_measured": {"yellow": True},
}
_TAGS = {"error": "ERROR", "fail": "FAIL", "warn": "WARN", "expected": "XFAIL", "known": "KNOWN"}
_FAINT = {"light": True}


def failure_text(verdicts: Iterable[Verdict]) -> str:
    """Every failing verdict in full, worst first."""
    verdicts = one_for_each_cause(list(verdicts))
    several = len({verdict.instance_key for verdict in verdicts}) > 1
    failing = [verdict for verdict in verdicts if verdict.fails]
    failing.sort(key=lambda verdict: (WORST_FIRST.index(verdict.status), verdict.needs_baseline))
    lines = []
    for verdict in failing:
        headline, *evidence = verdict_lines(verdict)
        name = printable(verdict.instance_key)
        lines += [f"{headline} [{name}]" if several and name not in headline else headline]
        lines += evidence
    return "\n".join(map(log_line, lines))


def summary_lines(
    report: Report, *, width: int, verbose: bool, evidence: bool = False
) -> list[Line]:
    """Text and pytest's markup. `evidence` is for where pytest has not shown the failures."""
    digest = Digest(report)
    limit = _VERBOSE_LIMIT if verbose else _LIMIT
    parts = [
        _table(digest, width, limit, verbose),
        _protected(digest, limit),
        _unmeasured(digest, limit, verbose),
        _notes(digest, limit),
        _changed_lines(report, limit),
        _gains(digest, limit),
        _findings(digest, limit, evidence or report.report_only, verbose),
        _result(digest, limit),
    ]
    lines: list[Line] = []
    for part in filter(None, map(list, parts)):
        lines += [("", {}), *part] if lines else part
    return [(log_line(text), dict(markup)) for text, markup in lines]


def _table(digest: Digest, width: int, limit: int, verbose: bool) -> Iterator[Line]:
    measured = [record for record in digest.tests if record.instances]
    shown = measured[:limit]
    profiles = [profile for record in shown for profile in record.instances[:limit]]
    if not profiles:
        return
    columns = columns_in_use(profiles)
    header = ["instance", "pid", *columns]
    rows = {
        id(p): [f"  {printable(p.key)}", str(p.pid), *(size_cell(COLUMNS[c](p)) for c in columns)]
        for p in profiles
    }
    widths = [max(map(_columns_taken, cells)) for cells in zip(header, *rows.values(), strict=True)]
    widths[0] = min(widths[0], max(16, width - sum(widths[1:]) - 2 * len(widths)))

    for device in digest.devices[:limit]:
        yield f"device: {device}", {}
    for code in digest.code[:limit]:
        yield f"code: {code}", _FAINT
    yield _row(header, widths), {"bold": True}
    for record in shown:
        yield _fit(printable(record.id), max(width - 1, 40)), _test_markup(record)
        for profile in record.instances[:limit]:
            yield _row(rows[id(profile)], widths), {}
            if len(digest.devices) > 1:
                yield f"    on {profile.device}", _FAINT
            if verbose and (figures := engine_figures(profile)):
                yield f"    the engine's own figures: {figures}", _FAINT
        yield from _rest(record.instances, limit, "instance")
    yield from _rest(measured, limit, "test")


def _test_markup(record: TestRecord) -> Markup:
    return {"red": True} if record.outcome in ("failed", "error") else {}


def _protected(digest: Digest, limit: int) -> Iterator[Line]:
    statements = protected(digest.tests)
    for text, count in statements[:limit]:
        yield f"limits: {text}{_times(count)}", {}
    yield from _rest(statements, limit, "line")


def _unmeasured(digest: Digest, limit: int, verbose: bool) -> Iterator[Line]:
    reasons, partly = digest.unmeasured, []
    if not verbose:
        # Few checks apply to every instance, so explain only those that judged none. Layers
        # are the exception, since a compiled graph hides them without the test's author knowing.
        judged = {f.verdict.check for f in digest.findings if f.level != "not_measured"}
        commonest = {check: (check, why, count) for check, why, count in reversed(reasons)}
        partly = sorted(commonest.keys() & judged - {"layer_growth"})
        reasons = [commonest[check] for check in sorted(commonest) if check not in partly]
    if reasons:
        yield "not measured", _FAINT
        width = max(len(check) for check, _, _ in reasons)
        for check, reason, count in reasons[:limit]:
            yield f"  {check:<{width}}  {reason}{_times(count)}", _FAINT
        yield from _rest(reasons, limit, "reason")
    if partly:
        yield f"not measured for some instances (-v says why): {', '.join(partly)}", _FAINT


def _notes(digest: Digest, limit: int) -> Iterator[Line]:
    notes = [*((remark, 1) for remark in digest.remarks), *digest.notes]
    for note, count in notes[:limit]:
        yield f"note: {note}{_times(count)}", {}
    yield from _rest(notes, limit, "note")


def _changed_lines(report: Report, limit: int) -> Iterator[Line]:
    if headline := changed_lines_headline(report):
        entries = changed_lines_entries(report, limit)
        yield headline, {}
        yield from ((f"  {entry}", {}) for entry in entries[:limit])
        yield from _rest(entries, limit, "file")


def _findings(digest: Digest, limit: int, evidence: bool, verbose: bool) -> Iterator[Line]:
    for run in by_instance(digest.notable[:limit]):
        level, record, instance = run[0].level, run[0].record, run[0].verdict.instance_key
        subject = f"{record.id}, {instance}" if instance else record.id
        yield f"{_TAGS[level]} {subject}", _COLOURS[level]
        for finding in run:
            # pytest shows no warning's evidence, so -v does.
            in_full = (evidence and level != "known") or (verbose and not finding.fails)
            for line in verdict_lines(finding.verdict)[: None if in_full else 1]:
                yield f"  {line}", {}
    yield from _rest(digest.notable, limit, "finding")


def _gains(digest: Digest, limit: int) -> Iterator[Line]:
    for gain in digest.gains[:limit]:
        yield f"GAIN {gain.record.id}, {gain.verdict.instance_key}", _COLOURS["pass"]
        for line in verdict_lines(gain.verdict):
            yield f"  {line}", {}
    yield from _rest(digest.gains, limit, "gain")


def _result(digest: Digest, limit: int) -> Iterator[Line]:
    for level, text in digest.obstacles[:limit]:
        first, *details = re.split(r"\n(?=  )", text)
        yield f"{_TAGS[level]} {first}", _COLOURS[level]
        yield from ((line, {}) for line in details)
    yield from _rest(digest.obstacles, limit, "problem")
    markup = {**_COLOURS[digest.level], "bold": True}
    if digest.tests or digest.report.left_out:
        yield f"{digest.title}: {digest.tally}", markup
    elif digest.failed:
        yield f"{digest.title}: nothing was measured", markup
    else:
        yield f"{digest.title}: no test started an engine or watched a module", markup


def _rest(entries: Sized, limit: int, noun: str) -> Iterator[Line]:
    if len(entries) > limit:
        where = "an HTML or JSON report has" if limit == _VERBOSE_LIMIT else "-v shows"
        yield f"... and {plural(len(entries) - limit, f'more {noun}')}, which {where}", _FAINT


def _times(count: int) -> str:
    return f" ({plural(count, 'instance')})" if count > 1 else ""


def _row(cells: list[str], widths: list[int]) -> str:
    name = _fit(cells[0], widths[0])
    figures = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
    return "  ".join([name + " " * (widths[0] - _columns_taken(name)), *figures])


def _fit(text: str, width: int) -> str:
    """Cut from the middle, since both ends of a name tell it from its neighbours."""
    kept = min(len(text), width)
    fitted = text
    while _columns_taken(fitted) > width:
        kept -= 1
        fitted = f"{text[: kept // 2]}…{text[len(text) - (kept + 1) // 2 :]}"
    return fitted


def _columns_taken(text: str) -> int:
    return sum(
        0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in ("W", "F"))
        for char in text
    )
