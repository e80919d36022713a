"""The executable lines that a change adds or edits."""

import ast
import difflib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from pytest_memprofile._line_log.statements import Statement, statements
from pytest_memprofile._revisions.git import Repository, Revision

_OTHER_SOURCE = {
    *(".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".inc", ".inl"),
    *(".cu", ".cuh", ".hip", ".asc", ".cce", ".ptx", ".pyx", ".pxd", ".rs", ".go"),
}


@dataclass(frozen=True)
class ChangedFile:
    path: str
    is_python: bool = True
    is_parsed: bool = True
    lines: tuple[int, ...] = ()  # on which a changed statement begins
    all_lines: tuple[int, ...] = ()  # on which any does
    in_functions: frozenset[int] = frozenset()
    in_kernels: frozenset[int] = frozenset()


def changed_files(repository: Repository, base: Revision, head: Revision) -> Iterator[ChangedFile]:
    changes = repository.changes(base, head)
    for path in sorted(changes.edited | changes.added):
        name = PurePosixPath(path)
        if _is_test(name):
            continue
        if name.suffix in _OTHER_SOURCE:
            yield ChangedFile(path, is_python=False)
        elif name.suffix == ".py":
            old = repository.read(base, changes.old_names.get(path, path))
            file = changed_file(path, old, repository.read(head, path))
            if file.lines or not file.is_parsed:
                yield file


def changed_file(path: str, old: bytes, new: bytes) -> ChangedFile:
    """Statements are compared, not text, so that comments and layout are no change."""
    before, after = _statements_of(old) or [], _statements_of(new)
    if after is None:
        return ChangedFile(path, is_parsed=False)
    texts = [each.text for each in before], [each.text for each in after]
    edits = difflib.SequenceMatcher(None, *texts, autojunk=False).get_opcodes()
    changed = (each for kind, _, _, i, j in edits if kind != "equal" for each in after[i:j])
    first = {each.line: each for each in reversed(after)}
    return ChangedFile(
        path,
        lines=tuple(sorted({each.line for each in changed})),
        all_lines=tuple(sorted(first)),
        in_functions=frozenset(line for line in first if first[line].in_function),
        in_kernels=frozenset(line for line in first if first[line].in_kernel),
    )


def _statements_of(source: bytes) -> list[Statement] | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are for the file's own import to give
            return statements(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):
        return None


def _is_test(path: PurePosixPath) -> bool:
    is_named = any(map(path.match, ("test_*.py", "*_test.py", "conftest.py")))
    return is_named or bool({"test", "tests"} & set(path.parts))
