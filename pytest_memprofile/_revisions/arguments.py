"""pytest's arguments as the user typed them in the work tree, for a copy of another revision."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_memprofile._errors import MemprofileError

_REFUSED = {
    **dict.fromkeys(
        ("--update-baselines", "--memprofile-update", "--memprofile-prune", "--memprofile-accept"),
        "revisions are judged against each other, and no baseline is stored; leave it out",
    ),
    **{
        f"--memprofile-{kind}": f"give memprofile --{kind} instead, before the `--`"
        for kind in ("json", "html", "markdown")
    },
}
_TAKE_NO_PATH = {"-k", "-m", "-p", "-n", "-o", "-W", "--deselect", "--memprofile-device"}


class Paths:
    """Leads a path that git follows to the copy, and any other to where it is."""

    def __init__(self, root: Path, copy: Path, ignored: Sequence[str]) -> None:
        self.root, self.copy, self.ignored = root, copy, set(map(Path, ignored))

    def in_repository(self, path: str | Path) -> Path | None:
        whole = Path(os.path.realpath(path))
        if not whole.is_relative_to(self.root):
            return None
        inside = whole.relative_to(self.root)
        return None if self.ignored & {inside, *inside.parents} else inside

    def led(self, path: str | Path) -> Path:
        inside = self.in_repository(path)
        return Path(path).absolute() if inside is None else self.copy / inside

    def translate(
        self, words: Sequence[str], old_names: Mapping[str, str]
    ) -> tuple[list[str], list[Path]]:
        """The arguments, and what they name outside the revision.

        `old_names` has the revision's names for files that have since been renamed.
        """
        translated, outside = [], []
        for previous, word in itertools.pairwise(["", *words]):
            flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
            path, colons, test = value.partition("::")
            is_path = path and not {previous, flag} & _TAKE_NO_PATH
            if is_path and (os.path.lexists(path) or os.path.lexists(self.led(path))):
                if (inside := self.in_repository(path)) is None:
                    outside.append(there := self.led(path))
                else:
                    there = self.copy / old_names.get(inside.as_posix(), inside)
                word = f"{flag}{equals}{there}{colons}{test}"
            translated.append(word)
        return translated, outside


def refuse_unfit(words: Sequence[str]) -> None:
    for word in words:
        if remedy := _REFUSED.get(flag := word.partition("=")[0]):
            raise MemprofileError(f"{flag} is among pytest's arguments: {remedy}")


def names_hardware(words: Sequence[str]) -> bool:
    joined = (*words, *map("=".join, itertools.pairwise(words)))
    return any(w.lower() in ("--memprofile-device=npu", "--memprofile-device=cuda") for w in joined)
