"""One self-contained page."""

from html import escape

from pytest_memprofile._data.report import Report
from pytest_memprofile._reports.terminal import summary_lines


def render_html(report: Report) -> str:
    lines = summary_lines(report, width=120, verbose=True, evidence=True)
    text = escape("\n".join(line for line, _ in lines))
    return f'<!doctype html><meta charset="utf-8"><title>memprofile</title><pre>{text}</pre>\n'
