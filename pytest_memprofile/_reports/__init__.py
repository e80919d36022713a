"""Renders a run's record for terminals, CI systems and browsers. Nothing here judges."""

from pytest_memprofile._reports.files import ReportKind, read_report, render, write_report

__all__ = ["ReportKind", "read_report", "render", "write_report"]
