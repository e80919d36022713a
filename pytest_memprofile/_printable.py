"""Makes test ids and instance names safe to print, in a terminal and in a CI log."""

import unicodedata

# Controls, invisible formatting (which can reverse text), lone surrogates, unassigned code
# points (which XML forbids some of), and line breaks.
_HIDDEN = frozenset({"Cc", "Cf", "Cs", "Cn", "Zl", "Zp"})


def printable(text: str) -> str:
    """The text on one line, with what cannot be seen written as Python escapes."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _HIDDEN else char for char in text
    )


def log_line(text: str) -> str:
    """A printable line that GitHub's runner will not take for a workflow command."""
    # The runner obeys "::name" after any indentation, and the older "##[name]" anywhere.
    line = printable(text).replace("##[", "##\\[")
    return line.replace("::", "\\::", 1) if line.lstrip().startswith("::") else line
