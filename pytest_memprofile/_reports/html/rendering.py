"""Fills the templates. Every value is escaped, so that a user's text stays text."""

import re
from importlib import resources

import jinja2
from markupsafe import Markup

from pytest_memprofile._data.sizes import format_change, format_size
from pytest_memprofile._printable import printable
from pytest_memprofile._reports.digest import LEVEL_NAMES, message_lines, plural


def _source(name: str) -> str:
    """A template's line breaks and indents are for its readers, and would be gaps on the page."""
    text = resources.files(__package__).joinpath(f"templates/{name}").read_text(encoding="utf-8")
    return re.sub(r"\n *", "", text) if name.endswith(".html") else text


def _shown(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.1f}"
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_templates = jinja2.Environment(
    loader=jinja2.FunctionLoader(_source),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_shown,
)
_templates.filters.update(
    size=format_size,
    change=format_change,
    plural=plural,
    commas="{:,}".format,
    level_name=LEVEL_NAMES.__getitem__,
    message_lines=message_lines,
    words=lambda name: name.replace("_", " "),
    share_of=lambda part, whole: f"width:{100 * part / (whole or 1):.2f}%",
    lines=lambda lines: Markup("\n").join(map(printable, lines)),
)


def fill(template: str, **values: object) -> str:
    return f"<!doctype html>\n{_templates.get_template(template).render(values)}\n"
