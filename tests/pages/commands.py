"""docs/commands.md, from the parser."""

import argparse
import html

from pytest_memprofile._cli import _parser
from tests.project import ROOT

PAGE = ROOT / "docs/commands.md"

_INTRODUCTION = """\
# Commands

`make docs` writes this page from `memprofile`'s parser. pytest's own flags are in
[the reference](reference.md#flags-and-config-keys). Every command exits with 2 for bad input, so 1
is always a result."""


def _row(action):
    value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    typed = " ".join(filter(None, (", ".join(action.option_strings), value)))
    meaning = html.escape((action.help or "") % vars(action), quote=False).replace("|", "\\|")
    return f"| `{typed}` | {meaning} |"


def page(_folder):
    commands = next(a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    summaries = {each.dest: each.help for each in commands._choices_actions}
    parts = [_INTRODUCTION]
    for name, parser in commands.choices.items():
        about = parser.description or summaries[name]
        arguments = [a for a in parser._actions if a.dest != "help" and a.help != argparse.SUPPRESS]
        table = ["| argument | meaning |", "| --- | --- |", *map(_row, arguments)]
        parts += [f"## `memprofile {name}`", f"{about[0].upper()}{about[1:].rstrip('.')}."]
        parts += ["\n".join(table)] if arguments else []
    return "\n\n".join(parts) + "\n"
