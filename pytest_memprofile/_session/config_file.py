"""Our keys in pytest's config file and in -o, as they were written.

`config.getini` will not do: it keeps an INI file's quotes and comments, turns a TOML table into
text, and holds a key to a single TOML type. Every pytest run loads this module.
"""

import argparse
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import iniconfig
import pytest

_INI_LINE = re.compile(r"""\s*(?:(["'])(?P<quoted>.*?)\1|(?P<bare>.*?))\s*(?:(?<!\S)[#;].*)?""")
_OWN_TABLE = re.compile(r"^\[ *(tool[.:])?(pytest[-_])?memprofile(\.\w+)? *\]", re.MULTILINE)
_ON = ("true", "yes", "on", "1", "t", "y")  # as pytest reads them
_OFF = ("false", "no", "off", "0", "f", "n")


class Given(NamedTuple):
    value: Any
    source: str  # for messages: the flag, or the file and the key

    def is_on(self) -> bool:
        if (word := str(self.value).strip().lower()) not in _ON + _OFF:
            raise pytest.UsageError(f"{self.source}: use true or false, not {self.value!r}")
        return word in _ON


def read_keys(config: pytest.Config, flags: argparse.Namespace) -> dict[str, Given]:
    keys = {}
    for file in dict.fromkeys(filter(None, (config.rootpath / "pyproject.toml", config.inipath))):
        text = file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""
        _refuse_own_table(file, text)
        if file == config.inipath:
            keys = {key: Given(it, f"{file}: {key}") for key, it in _section(file, text).items()}
    for override in getattr(flags, "override_ini", None) or ():
        key, _, value = override.partition("=")
        keys[key] = Given(value, f"-o {key}")
    ours = {key: given for key, given in keys.items() if key.lower().startswith("memprofile")}
    for key, given in ours.items():
        if key != (right := key.lower().replace("-", "_")):  # pytest would only warn
            raise pytest.UsageError(f"{given.source}: write this key as {right}")
    return {key: given for key, given in ours.items() if given.value != ""}


def _refuse_own_table(file: Path, text: str) -> None:
    if table := _OWN_TABLE.search(text):
        raise pytest.UsageError(
            f"{file}: {table[0]} is not read; move its keys to pytest's own section, such as "
            "[tool.pytest.ini_options] or [pytest], and name them like memprofile_device"
        )


def _section(file: Path, text: str) -> dict[str, Any]:
    """pytest has parsed this file already, so its syntax is sound."""
    if "memprofile" not in text.lower():
        return {}
    if file.suffix == ".toml":
        return _toml_section(text)
    if name := {".ini": "pytest", ".cfg": "tool:pytest"}.get(file.suffix):
        section = iniconfig.IniConfig(file, text).sections.get(name, {})
        return {key: "\n".join(map(unquoted, it.splitlines())) for key, it in section.items()}
    return {}


def _toml_section(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    document = tomllib.loads(text)
    table = document.get("tool", {}).get("pytest") or document.get("pytest", {})
    return {**table, **table.get("ini_options", {})}


def unquoted(line: str) -> str:
    """Without the quotes around it, or the comment after it."""
    match = _INI_LINE.fullmatch(line)
    return match["quoted"] or match["bare"] or "" if match else line
