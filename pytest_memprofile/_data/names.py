"""Default names for instances."""

import itertools
from collections.abc import Container


def short_model_name(model: object) -> str:
    """The last part of a hub id or a path, also where vLLM has resolved the id to its cache."""
    parts = str(model).rstrip("/").split("/")
    if len(parts) >= 3 and parts[-2] == "snapshots" and parts[-3].startswith("models--"):
        return parts[-3].rpartition("--")[2]
    return parts[-1]


def numbered(name: str, taken: Container[str]) -> str:
    """The name itself, or `name-2`, `name-3` and so on."""
    candidates = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def number_in(name: str, stem: str) -> int | None:
    """Which of the names that `numbered` makes from the stem this is, if it is one."""
    if name == stem:
        return 1
    number = name.removeprefix(f"{stem}-")
    return int(number) if number != name and number.isdecimal() else None
