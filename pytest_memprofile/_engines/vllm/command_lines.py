"""Reads `vllm serve` commands as people paste them from a shell script. Needs no vLLM."""

import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import Template

from pytest_memprofile._data.names import short_model_name
from pytest_memprofile._errors import MemprofileError

_VARIABLE = re.compile(r"[A-Za-z_]\w*=")
_NAME = re.compile(r"\s*#\s*name\s*:\s*(\S.*?)\s*")
_REDIRECTION = re.compile(r"\d?>|&$|&>|\|$")
_SERVERS = (["vllm", "serve"], ["-m", "vllm.entrypoints.openai.api_server"])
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
    settings = list(itertools.takewhile(lambda w: _VARIABLE.match(w) and w[0].isupper(), words))
    rest = list(words[len(settings) :])
    return dict(setting.split("=", 1) for setting in settings), _after_server(rest) or rest


def _after_server(words: list[str]) -> list[str] | None:
    return next((words[at + 2 :] for at in range(3) if words[at : at + 2] in _SERVERS), None)


def read_deployments(text: str) -> list[Deployment]:
    variables: dict[str, str] = {}
    found: dict[str, Deployment] = {}
    for line, name, typed in _statements(text):
        words = [Template(word).safe_substitute(variables) for word in typed]
        words = words[words[0] == "export" :]
        settings = dict(w.split("=", 1) for w in itertools.takewhile(_VARIABLE.match, words))
        if not (rest := list(itertools.dropwhile(_VARIABLE.match, words))):
            variables |= settings
            continue
        if not (command := _after_server(rest)):
            raise MemprofileError(
                f"line {line} is neither `vllm serve MODEL ...` nor `export NAME=VALUE`; "
                "if it continues the line before, end that with a backslash"
            )
        command = list(itertools.takewhile(lambda word: not _REDIRECTION.match(word), command))
        name = name or _default_name(command, line)
        if name in found:
            raise MemprofileError(
                f"lines {found[name].line} and {line} are both called {name}, and a baseline "
                "goes by the name; put `# name: ...` above each"
            )
        own = {k: v for k, v in (variables | settings).items() if not _OF_THE_MACHINE.fullmatch(k)}
        found[name] = Deployment(name, line, own, tuple(command))
    return list(found.values())


def _statements(text: str) -> Iterator[tuple[int, str | None, list[str]]]:
    """Each with its first line, and the name in the comments above it."""
    name, first, pending = None, 0, ""
    for number, line in enumerate(text.splitlines(), 1):
        if not pending:
            first = number
            if named := _NAME.fullmatch(line):
                name = named[1]
        if line.rstrip().endswith("\\") and not line.lstrip().startswith("#"):
            pending += line.rstrip()[:-1] + " "
            continue
        try:
            words, pending = shlex.split(pending + line, comments=True), ""
        except ValueError:  # a quoted value, such as JSON, goes on
            pending += line + "\n"
            continue
        if words:
            yield first, name, words
            name = None if "serve" in words or _SERVERS[1][1] in words else name
    if pending.strip():
        raise MemprofileError(f"line {first} has a quote or a backslash that nothing follows up")


def _default_name(command: Sequence[str], line: int) -> str:
    words = [part for word in command for part in re.split("(?<=^--model)=", word)]
    if "--model" in words[:-1]:
        return short_model_name(words[words.index("--model") + 1])
    if not words or words[0].startswith("-"):
        raise MemprofileError(f"line {line} names no model; add one, or `# name: ...` above it")
    return short_model_name(words[0])
