"""Reads a git repository and never writes to it: not its files, its index or its objects."""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_memprofile._compiler import cache_folder, fingerprint
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._revisions.programs import ProgramError, run_program

# With these on, git would write beside the user's index, or leave files out of ours.
_SETTINGS = ("core.splitIndex", "core.sparseCheckout", "core.fsmonitor", "submodule.recurse")


@dataclass(frozen=True)
class Revision:
    commit: str
    tree: str
    subject: str
    modified: bool = False  # it is the work tree, with changes on top of the commit

    def __str__(self) -> str:
        return f"{self.commit[:10]}{' with uncommitted changes' if self.modified else ''}"


@dataclass(frozen=True)
class Changes:
    """Paths from the repository's root. A renamed file is also among the added and the deleted."""

    edited: frozenset[str]
    added: frozenset[str]
    deleted: frozenset[str]
    old_names: dict[str, str]


class Repository:
    def __init__(self, inside: Path) -> None:
        try:
            asked = ("rev-parse", "--show-toplevel", "--git-dir", "--git-path", "objects")
            found = run_program("git", *asked, cwd=inside, doing=f"find a repository at {inside}")
        except ProgramError as error:
            raise MemprofileError(f"{error}\nrun this in a git clone") from None
        self.root, self._git_folder, objects = ((inside / p).resolve() for p in found.splitlines())
        self.scratch = cache_folder() / "checkouts" / fingerprint((), self.root)
        (self.scratch / ".objects").mkdir(parents=True, exist_ok=True)
        self._variables = {
            "GIT_DIR": str(self._git_folder),
            "GIT_OBJECT_DIRECTORY": str(self.scratch / ".objects"),
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": f'"{objects}"'
            if ":" in str(objects)
            else str(objects),
            "GIT_OPTIONAL_LOCKS": "0",
        }

    def revision(self, name: str) -> Revision:
        if ".." in name:
            raise MemprofileError(f"{name!r} is a range; give its two revisions as two words")
        try:
            commit = self._git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        except ProgramError:
            raise MemprofileError(
                f"{name!r} is not a commit of {self.root}; check its spelling, or `git fetch` it "
                "(a shallow clone lacks older commits)"
            ) from None
        return self._revisions("--max-count=1", commit.strip())[0]

    def line_between(
        self, first: Revision, last: Revision, paths: Sequence[str] = ()
    ) -> list[Revision]:
        """The commits after `first` up to `last`, oldest first, by first parents."""
        span = f"{first.commit}..{last.commit}"
        return self._revisions("--first-parent", "--reverse", span, "--", *paths)

    def is_ancestor(self, older: Revision, newer: Revision) -> bool:
        return not self._revisions("--max-count=1", f"{newer.commit}..{older.commit}")

    def has_diverged(self, base: Revision, head: Revision) -> bool:
        """Whether the base has gone on since the head left it. A shallow clone may not know."""
        try:
            return self._git("merge-base", base.commit, head.commit).strip() != base.commit
        except ProgramError:
            return False

    def work_tree(self) -> Revision:
        """As it is now, with the untracked files that git does not ignore."""
        head = self.revision("HEAD")
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            index = Path(folder, "index")
            if (self._git_folder / "index").exists():
                shutil.copy2(self._git_folder / "index", index)
            # Git would take its index's word for these, and miss an edit.
            flagged = re.findall(r"(?:^|(?<=\0))[hsS] ([^\0]+)", self._git("ls-files", "-vz"))
            if present := [path for path in flagged if os.path.lexists(self.root / path)]:
                for flag in ("--no-assume-unchanged", "--no-skip-worktree"):
                    self._git("update-index", flag, "--", *present, index=index)
            venvs = (f":(exclude,literal){folder}" for folder in self._untracked_venvs())
            self._git("add", "--all", "--", ".", *venvs, index=index)
            tree = self._git("write-tree", index=index).strip()
        return Revision(head.commit, tree, head.subject, modified=tree != head.tree)

    def changes(self, old: Revision, new: Revision) -> Changes:
        listed = self._git("diff-tree", "-r", "-z", "-M", "--name-status", old.tree, new.tree)
        words = iter(listed.split("\0")[:-1])
        by_status: dict[str, set[str]] = {"A": set(), "D": set(), "M": set()}
        old_names = {}
        for status, path in zip(words, words, strict=True):
            if status.startswith("R"):
                old_names[next(words)] = path
            else:
                by_status.get(status, by_status["M"]).add(path)
        return Changes(
            edited=frozenset(by_status["M"]),
            added=frozenset({*by_status["A"], *old_names}),
            deleted=frozenset({*by_status["D"], *old_names.values()}),
            old_names=old_names,
        )

    def files(self, revision: Revision) -> set[str]:
        return set(self._git("ls-tree", "-r", "-z", "--name-only", revision.tree).split("\0")[:-1])

    def read(self, revision: Revision, path: str) -> bytes:
        """Empty unless it is a plain file there."""
        entry = self._git("ls-tree", "-z", revision.tree, "--", f":(literal){path}")
        blob = re.match(r"100\d+ blob (\w+)", entry)
        return os.fsencode(self._git("cat-file", "blob", blob[1])) if blob else b""

    def ignored(self) -> list[str]:
        """What the work tree has and git ignores. A whole folder ends with a slash."""
        asked = ("--others", "--ignored", "--exclude-standard", "--directory")
        return [*self._git("ls-files", "-z", *asked).split("\0")[:-1], *self._untracked_venvs()]

    def _untracked_venvs(self) -> list[str]:
        """Before Python 3.13, `python -m venv` does not have git ignore its folder."""
        asked = ("--others", "--exclude-standard", "--", ":(glob)**/*/pyvenv.cfg")
        files = self._git("ls-files", "-z", *asked).split("\0")[:-1]
        return [file.removesuffix("pyvenv.cfg") for file in files]

    def export(self, revision: Revision, folder: Path) -> list[str]:
        """Make the folder hold just that revision, and list the submodules that it could not."""
        index = folder / ".git/exported"  # with which only the files that differ are written
        if not (folder / ".git").exists():  # marks the root, for the paths of annotations
            run_program("git", "init", "--quiet", "--template=", folder, doing=f"make {folder}")
        Path(f"{index}.lock").unlink(missing_ok=True)  # a killed run's
        self._git("read-tree", "--reset", "-u", revision.tree, index=index, work_tree=folder)
        _drop_stale_bytecode(folder)
        self._git("clean", "-ffdxq", "--exclude=*.pyc", index=index, work_tree=folder)
        entries = self._git("ls-tree", "-r", "-z", revision.tree)
        submodules = re.findall(r"(?:^|(?<=\0))160000 commit (\w+)\t([^\0]+)", entries)
        return [
            path for commit, path in submodules if not self._export_submodule(commit, path, folder)
        ]

    def _export_submodule(self, commit: str, path: str, folder: Path) -> bool:
        if (self.root / path / ".git").exists():
            submodule = Repository(self.root / path)
            if submodule._git("rev-list", "--ignore-missing", "--max-count=1", commit):
                submodule.export(submodule.revision(commit), folder / path)
                return True
        shutil.rmtree(folder / path, ignore_errors=True)  # it may hold another revision's
        return False

    def _revisions(self, *asked: str) -> list[Revision]:
        listed = self._git("rev-list", "--format=%H %T %s", *asked).split("\n")[1::2]
        return [Revision(*line.split(" ", 2)) for line in listed]  # type: ignore[arg-type]

    def _git(self, *words: str, index: Path | None = None, work_tree: Path | None = None) -> str:
        env = {**self._variables, "GIT_WORK_TREE": str(work_tree or self.root)}
        if index:
            env["GIT_INDEX_FILE"] = str(index)
        settings = [word for name in _SETTINGS for word in ("-c", f"{name}=false")]
        settings += ["-c", f"core.hooksPath={os.devnull}"]
        doing = f"read {self.root} with `git {words[0]}`"
        return run_program(
            "git", *settings, *words, cwd=work_tree or self.root, env=env, doing=doing
        )


def _drop_stale_bytecode(folder: Path) -> None:
    """Python goes by whole seconds and size, which two revisions of a file may share."""
    for compiled in folder.rglob("*.pyc"):
        source = compiled.parent.parent / f"{compiled.name.partition('.')[0]}.py"
        if compiled.parent.name == "__pycache__" and (
            not source.exists() or source.stat().st_mtime_ns >= compiled.stat().st_mtime_ns
        ):
            compiled.unlink()
