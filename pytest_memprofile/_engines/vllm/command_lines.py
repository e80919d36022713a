"""Reads `vllm serve` commands as people paste them from a shell script. Needs no vLLM."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_memprofile._data.names import short_model_name
from pytest_memprofile._engines.vllm.shell_words import Statement, expanded, statements
from pytest_memprofile._errors import MemprofileError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_NAME = re.compile(r"#\s*name\s*:\s*(\S.*?)\s*")
_PREFIXES = ("export", "env", "nohup", "exec", "setsid", "time")
_SERVER = re.compile(r"(.*/)?(vllm serve|python[\d.]* -m vllm\.entrypoints\.openai\.api_server)")
# These describe the machine that the command was written for.
_OF_THE_MACHINE = re.compile(r"\w+_(VISIBLE_DEVICES|IFNAME)|LD_\w+|(PYTHON)?PATH|\w+_(IF|HOST)_IP")


@dataclass(frozen=True)
class Deployment:
    name: str
    line: int  # counted from 1
    variables: dict[str, str]
    command: tuple[str, ...]  # what follows `vllm serve`


def split_pasted(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The variables that a command line sets, and what follows the name of vLLM's server."""
    settings = list(itertools.takewhile(re.compile(r"[A-Z_][A-Z0-9_]*=").match, words))
    rest = list(words[len(settings) :])
    command = _after_server(rest)
    return dict(each.split("=", 1) for each in settings), rest if command is None else command


def _after_server(words: list[str]) -> list[str] | None:
    return next((words[n:] for n in (2, 3) if _SERVER.fullmatch(" ".join(words[:n]))), None)


def read_deployments(text: str) -> list[Deployment]:
    exported: dict[str, str] = {}
    found: dict[str, Deployment] = {}
    for statement in statements(text):
        try:
            variables, words = _settings_and_words(statement.words, exported)
            if not words:
                exported = variables
                continue
            if (command := _after_server(words)) is None:
                raise MemprofileError(
                    f"{words[0]} is neither `vllm serve` nor `export NAME=VALUE`; if it "
                    "continues the line before, end that with a backslash"
                )
            if (name := _name(statement, command)) in found:
                raise MemprofileError(
                    f"the command on line {found[name].line} is called {name} too, and a baseline "
                    "goes by the name; put `# name: ...` above each"
                )
        except MemprofileError as error:
            raise MemprofileError(f"line {statement.line}: {error}") from None
        found[name] = Deployment(name, statement.line, variables, tuple(command))
    if not found:
        raise MemprofileError("it has no `vllm serve` command; add one, or delete the file")
    return list(found.values())


def _settings_and_words(
    typed: Sequence[str], exported: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    variables = dict(exported)
    for position, word in enumerate(typed):
        if setting := _ASSIGNMENT.fullmatch(word):
            if not _OF_THE_MACHINE.fullmatch(setting[1]):
                known = {**os.environ, **variables}
                (variables[setting[1]],) = expanded(setting[2], known, splits=False)
        elif word not in _PREFIXES:
            known = {**os.environ, **exported}  # a command's own are set only once it runs
            return variables, [w for each in typed[position:] for w in expanded(each, known)]
    return variables, []


def _name(statement: Statement, command: Sequence[str]) -> str:
    name = None
    for comment in statement.comments:
        if named := _NAME.fullmatch(comment):
            name = named[1]
        elif "vllm serve" in comment:  # the name was that command's
            name = None
    if name and re.search(r"::|[\[\]]", name):
        raise MemprofileError(f"pytest could not select {name}; leave out `::` and brackets")
    words = [part for word in command for part in re.split("(?<=^--model)=", word)]
    model = words[words.index("--model") + 1 :] if "--model" in words else words
    if not name and (not model or model[0].startswith("-")):
        raise MemprofileError(
            "it takes its name from its model; put that first, or `# name: ...` above"
        )
    return name or short_model_name(model[0])
