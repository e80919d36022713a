"""The part of a shell's syntax that launch scripts use. shlex cannot tell how a word was quoted."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from pytest_memprofile._errors import MemprofileError

_CONTINUATION = r"\\[ \t]*\n"  # editors leave spaces after the backslash
_PART = rf"""'[^']*' | "(?:\\.|[^"\\])*" | {_CONTINUATION} | \\. | \$\([^\n]*\) | `[^`]*`
    | [^\s'"\\;&|<>`]"""
_TOKEN = re.compile(
    rf"""(?P<space>[ \t]+ | {_CONTINUATION}) | (?P<comment>\#[^\n]*)
    | (?P<redirection>(?:\d*|&)(?:>>?|<)&?[ \t]*(?:{_PART})+)
    | (?P<end>\n | && | [;&]) | (?P<pipe>\|&?) | (?P<word>(?:{_PART})+) | (?P<unclosed>.)""",
    re.VERBOSE | re.DOTALL,
)
_PIECE = re.compile(
    rf"""(?P<joined>{_CONTINUATION}) | \\(?P<escaped>.) | (?P<quote>['"]) | \$(?P<name>[A-Za-z_]\w*)
    | \$\{{(?P<braced>\w+)(?::?-(?P<default>[^{{}}$]*))?\}} | (?P<other>\$[({{\d@*]|`) | .""",
    re.VERBOSE | re.DOTALL,
)


@dataclass
class Statement:
    line: int  # counted from 1
    words: list[str] = field(default_factory=list)  # as typed
    comments: list[str] = field(default_factory=list)  # on the lines just above it


def statements(text: str) -> Iterator[Statement]:
    """Less redirections, and whatever their output is piped to."""
    line, current, is_piped, previous = 1, Statement(1), False, "end"
    for token in _TOKEN.finditer(re.sub(r"\r\n?", "\n", text) + "\n"):
        kind = token.lastgroup or ""
        if kind == "unclosed":
            raise MemprofileError(f"line {line} has a {token[0]} that nothing closes or follows")
        if kind == "end" and (current.words or previous == "end"):
            yield from [current] if current.words else []
            current, is_piped = Statement(line), False
        elif kind == "comment" and not current.words:
            current.comments.append(token[0])
        elif kind == "word" and not is_piped:
            current.line = current.line if current.words else line
            current.words.append(token[0])
        is_piped |= kind == "pipe"
        line, previous = line + token[0].count("\n"), previous if kind == "space" else kind


def expanded(word: str, variables: Mapping[str, str], *, splits: bool = True) -> list[str]:
    """Without its quotes, and with variables' values. One outside quotes may give several words."""
    words, quote = [""], ""
    for piece in _PIECE.finditer(word):
        text, name = piece[0], piece["name"] or piece["braced"]
        if quote == "'":
            quote = "" if text.endswith("'") else quote
            text = text.removesuffix("'")
        elif piece["quote"] and quote in ("", text):
            quote, text = "" if quote else text, ""
        elif piece["other"]:
            raise MemprofileError(f"only a shell can work out {word}; write its value")
        elif name:
            text = variables.get(name) or piece["default"] or ""
            if name not in variables and piece["default"] is None:
                raise MemprofileError(f"${name} is not set; set it above, or write its value")
            if splits and not quote:
                first, *others = re.split(r"\s+", text)
                words, text = [*words[:-1], words[-1] + first, *others], ""
        elif piece["joined"]:
            text = ""
        elif piece["escaped"] and (not quote or piece["escaped"] in '$`"\\'):
            text = piece["escaped"]
        words[-1] += text
    return [each for each in words if each or not splits or word in ("''", '""')]
