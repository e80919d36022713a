"""Builds HTML in which every plain string is text, so that escaping cannot be forgotten."""

from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from pytest_memprofile._printable import printable


class Html(str):
    """Markup that is already safe."""


Content: TypeAlias = str | Iterable["Content"] | None


def tag(name: str, classes: str = "", /, *children: Content, **attributes: object) -> Html:
    """An attribute that is None or False is left out. Underscores in its name become hyphens."""
    listed = "".join(
        f' {key.replace("_", "-")}="{_text(_value(value))}"'
        for key, value in {"class": classes or None, **attributes}.items()
        if value is not None and value is not False
    )
    return Html(f"<{name}{listed}>{_join(children)}</{name}>")


def preformatted(lines: Iterable[str]) -> Html:
    return tag("pre", "", Html("\n".join(map(_text, lines))))


def _join(content: Content) -> str:
    if content is None:
        return ""
    if isinstance(content, str):
        return content if isinstance(content, Html) else _text(content)
    return "".join(map(_join, content))


def _value(value: object) -> str:
    if value is True:
        return ""
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def _text(text: str) -> str:
    return escape(printable(text))
