"""What the report's template shows: a header, and one folding card for each test."""

from typing import NamedTuple

from pytest_memprofile._data.places import beyond_the_largest
from pytest_memprofile._data.report import Report, TestRecord
from pytest_memprofile._reports.changed_lines import changed_lines_entries, changed_lines_headline
from pytest_memprofile._reports.digest import (
    ADVICE,
    ADVISED_COMMAND,
    LEVEL_NAMES,
    Digest,
    Finding,
    Level,
    by_cause,
    findings_of,
    line_at_fault,
)
from pytest_memprofile._reports.html.devices import DeviceBars, device_bars
from pytest_memprofile._reports.html.instance import InstanceSection
from pytest_memprofile._reports.html.rendering import fill
from pytest_memprofile._reports.protected import protected

_UNFOLDED = 5  # cards open at first: the worst, or all of a short report
_LISTED = 8  # findings, at the top


class _Card(NamedTuple):
    record: TestRecord
    level: Level
    is_open: bool
    checks: list[str]
    findings: list[Finding]
    devices: list[DeviceBars]
    instances: list[InstanceSection]


def render_html(report: Report) -> str:
    digest = Digest(report)
    short = len(digest.tests) <= _UNFOLDED
    changed = [*digest.notable, *digest.gains]
    levels: dict[str, set[Level]] = {}
    for finding in digest.findings:
        levels.setdefault(finding.verdict.check, set()).add(finding.level)
    return fill(
        "report.html",
        digest=digest,
        title=digest.title,
        measured_tests=sum(bool(record.instances) for record in digest.tests),
        counts=[(level, digest.counts[level]) for level in LEVEL_NAMES if digest.counts[level]],
        changed=changed[:_LISTED],
        more_changed=len(changed[_LISTED:]),
        line_of=line_at_fault,
        held=sorted(check for check, own in levels.items() if own & {"pass", "fail", "known"}),
        unjudged=sorted(check for check, own in levels.items() if own == {"not_measured"}),
        protected=protected(digest.tests),
        changed_lines=changed_lines_headline(report),
        lines_not_run=changed_lines_entries(report),
        cards=(
            _card(record, short=short, near_top=position < _UNFOLDED)
            for position, record in enumerate(digest.tests)
        ),
        advice=ADVICE,
        advised_command=ADVISED_COMMAND,
        beyond_the_largest=beyond_the_largest,
        unindented=lambda lines: [line.removeprefix("  ") for line in lines],
    )


def _card(record: TestRecord, *, short: bool, near_top: bool) -> _Card:
    findings = findings_of(record)
    notable = [finding for finding in by_cause(findings) if finding.notable]
    level: Level = findings[0].level if findings else "not_measured"
    if not notable and record.outcome in ("failed", "error"):
        level = "warn"
    return _Card(
        record,
        level,
        is_open=short or (near_top and bool(notable)),
        checks=list(dict.fromkeys(finding.verdict.check for finding in notable)),
        findings=notable or [finding for finding in findings if finding.is_gain],
        devices=device_bars(record.instances),
        instances=[
            InstanceSection(profile, record.baselines.get(profile.key), findings)
            for profile in record.instances
        ],
    )
