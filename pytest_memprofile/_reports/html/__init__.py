"""One self-contained page: inline styles and charts, no script, and nothing to fetch."""

from pytest_memprofile._reports.html.page import render_html

__all__ = ["render_html"]
