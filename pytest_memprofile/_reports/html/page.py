"""The page, and one folding card for each test."""

from collections.abc import Iterator
from importlib import resources

from pytest_memprofile._data.report import Report, TestRecord
from pytest_memprofile._data.sizes import format_size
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
    message_lines,
    plural,
)
from pytest_memprofile._reports.html.devices import device_bars
from pytest_memprofile._reports.html.instance import all_changes, instance_section
from pytest_memprofile._reports.html.markup import Content, Html, preformatted, tag
from pytest_memprofile._reports.protected import protected

_UNFOLDED = 5  # cards open at first: the worst, or all of a short report
_HEAD = (
    '<meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def render_html(report: Report) -> str:
    digest = Digest(report)
    short = len(digest.tests) <= _UNFOLDED
    cards = [
        [_card(record, short=short, near_top=position < _UNFOLDED), Html("\n")]
        for position, record in enumerate(digest.tests)
    ]
    advice = tag("footer", "muted", f"{ADVICE} ", tag("code", "", ADVISED_COMMAND))
    return document(
        digest.title, _header(digest), cards, advice if digest.needs_baselines else None
    )


def document(title: str, *content: Content) -> str:
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    head = tag("head", "", Html(_HEAD), tag("title", "", title), tag("style", "", Html(style)))
    body = tag("body", "", tag("main", "", content))
    return f"<!doctype html>\n{tag('html', '', head, body, lang='en')}\n"


def _header(digest: Digest) -> Html:
    tests = sum(bool(record.instances) for record in digest.tests)
    counts = [
        tag("li", f"count {level}", tag("b", "", f"{digest.counts[level]:,}"), f" {name}")
        for level, name in LEVEL_NAMES.items()
        if digest.counts[level]
    ]
    return tag(
        "header",
        digest.level,
        tag("p", "label", "pytest-memprofile"),
        tag("h1", "", tag("span", "dot"), digest.title),
        tag(
            "p",
            "muted",
            f"{plural(digest.instance_count, 'instance')} in {plural(tests, 'test')}",
            " on" if digest.devices else None,
            ([" ", tag("span", "chip", device)] for device in digest.devices),
        ),
        tag("ul", "counts", counts, aria_label="checks"),
        (tag("p", "muted", text) for text in (*digest.code, *digest.remarks)),
        (
            tag("p", "muted", f"Limits: {text} ({plural(count, 'engine')})")
            for text, count in protected(digest.tests)
        ),
        _changed_lines(digest.report),
        (tag("p", f"finding {level}", text) for level, text in digest.obstacles),
    )


def _changed_lines(report: Report) -> Html | None:
    headline, entries = changed_lines_headline(report), changed_lines_entries(report)
    if not entries:
        return tag("p", "muted", headline) if headline else None
    listed = tag("ul", "", (tag("li", "", tag("code", "", entry)) for entry in entries))
    return tag("details", "muted", tag("summary", "", headline), listed, open=len(entries) <= 10)


def _card(record: TestRecord, *, short: bool, near_top: bool) -> Html:
    findings = findings_of(record)
    notable = [finding for finding in by_cause(findings) if finding.notable]
    gains = [finding for finding in findings if finding.is_gain and not notable]
    level: Level = findings[0].level if findings else "not_measured"
    if not notable and record.outcome in ("failed", "error"):
        level = "warn"
    peak = max((profile.peak_bytes for profile in record.instances), default=None)
    summary = tag(
        "summary",
        level,
        tag("span", "dot"),
        tag("h2", "", record.id),
        (tag("span", "chip", check) for check in dict.fromkeys(f.verdict.check for f in notable)),
        tag("span", "muted", record.outcome, None if peak is None else f" · {format_size(peak)}"),
    )
    body = tag("div", "body", map(_finding, notable + gains), _measurements(record, findings))
    return tag("details", "test", summary, body, open=short or (near_top and bool(notable)))


def _finding(finding: Finding) -> Html:
    headline, *evidence = message_lines(finding.verdict)
    result = "gained" if finding.is_gain else LEVEL_NAMES[finding.level]
    about = (f"{finding.verdict.check} {result}", finding.verdict.instance_key)
    return tag(
        "div",
        f"finding {finding.level}",
        tag("p", "about", " · ".join(filter(None, about))),
        tag("p", "headline", headline),
        preformatted(line.removeprefix("  ") for line in evidence) if evidence else None,
        all_changes(finding.verdict.changes),
    )


def _measurements(record: TestRecord, findings: list[Finding]) -> Iterator[Html]:
    yield from device_bars(record.instances)
    for profile in record.instances:
        own = [finding for finding in findings if finding.verdict.instance_key == profile.key]
        yield instance_section(profile, record.baselines.get(profile.key), own)
