"""GitHub workflow commands that put each finding on its line in a pull request."""

import posixpath

from pytest_memprofile._data.report import Report
from pytest_memprofile._printable import printable
from pytest_memprofile._reports.digest import Digest, Finding, line_at_fault, plural, verdict_lines

# GitHub shows this many errors and this many warnings of one step, and drops the rest.
_PER_LEVEL = 10
_MAX_MESSAGE = 4000


def annotations(report: Report, root_prefix: str = "") -> list[str]:
    """Worst first. `root_prefix` is the path from the repository's root to pytest's."""
    digest = Digest(report)
    failure = "warning" if report.report_only else "error"
    commands: dict[str, list[str]] = {"error": [], "warning": []}
    for kind, text in digest.obstacles:
        level = failure if kind == "error" else "warning"
        commands[level].append(_command(level, [printable(text)], title="memprofile"))
    for finding in digest.notable:
        if finding.level not in ("expected", "known"):
            level = failure if finding.fails else "warning"
            commands[level].append(_annotation(level, finding, root_prefix))

    lines = [command for group in commands.values() for command in group[:_PER_LEVEL]]
    if rest := sum(map(len, commands.values())) - len(lines):
        text = f"{plural(rest, 'more finding')} did not fit here; see the report"
        lines.append(_command("notice", [text], title="memprofile"))
    return lines


def _annotation(level: str, finding: Finding, root_prefix: str) -> str:
    record, verdict = finding.record, finding.verdict
    place = {}
    line = line_at_fault(verdict)
    if line and line.repository_path:
        place = {"file": line.repository_path, "line": str(line.number)}
    elif record.path:
        place["file"] = posixpath.normpath(posixpath.join(root_prefix, record.path))
        if record.line is not None:
            place["line"] = str(record.line)
    title = f"memprofile {verdict.check}: {verdict.instance_key}".removesuffix(": ")[:200]
    lines = [*verdict_lines(verdict), f"in {printable(record.id)}"]
    return _command(level, lines, **place, title=title)


def _command(level: str, lines: list[str], **properties: str) -> str:
    listed = ",".join(f"{name}={_property(value)}" for name, value in properties.items())
    message = "\n".join(lines)[:_MAX_MESSAGE]
    return f"::{level} {listed}::{_data(message)}"


def _data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(printable(text)).replace(":", "%3A").replace(",", "%2C")
