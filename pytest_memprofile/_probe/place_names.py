"""Names an allocation's place from its source, so that the name outlasts edits around it."""

import ast
import functools
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_memprofile._collector import collector_paused
from pytest_memprofile._data.places import PART_SEPARATOR, VIA, Line, Place
from pytest_memprofile._meters.sites import Frame, Site, short_path

_PROJECT_FILES = (".git", "pyproject.toml", "setup.py", "pytest.ini")
_HASH = re.compile(r"[0-9a-f]{16,}")
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")  # in the order of the source
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_NO_CALL_INSIDE = (ast.Call, ast.Constant, ast.Name)  # that could be the outermost


class _Statement(NamedTuple):
    first: int
    last: int
    function: str
    label: str
    is_helper: bool  # its function does nothing but return it


@functools.lru_cache(maxsize=4096)
def place_of(site: Site) -> Place:
    name, line, is_helper = _describe(site.frame)
    if not (is_helper and site.caller):
        return Place(name, line)
    caller_name, caller, _ = _describe(site.caller)
    return Place(f"{caller_name}{VIA}{name}", line, caller)


def _describe(frame: Frame) -> tuple[str, Line, bool]:
    around = [s for s in _statements(frame.filename) if s.first <= frame.line <= s.last]
    if around:
        _, _, function, label, is_helper = around[-1]
    else:  # torch.compile puts line numbers in the names of the functions that it splits
        function = re.sub(r"^torch_dynamo_resume_in_|_at_\d+$", "", frame.function)
        label, is_helper = "", False
    name = PART_SEPARATOR.join(filter(None, (package_path(frame.filename), function, label)))
    line = Line(short_path(frame.filename), frame.line, function, _repository_path(frame.filename))
    return name, line, is_helper


@functools.cache
def package_path(filename: str) -> str:
    """The same whether the package is installed or checked out, and wherever."""
    _, installed, inside = filename.rpartition(f"-packages{os.sep}")
    if not installed:
        file = Path(filename).absolute()
        start = file.parent
        for folder in file.parents:
            if any(os.path.lexists(folder / name) for name in _PROJECT_FILES):
                break
            if os.path.lexists(folder / "__init__.py"):
                start = folder.parent
        inside = file.relative_to(start).as_posix()
    return _HASH.sub("*", inside)  # a model's own code is kept in a folder for each revision


@functools.cache
def _repository_path(filename: str) -> str | None:
    here, file = Path.cwd(), Path(os.path.realpath(filename))
    checkouts = (folder for folder in (here, *here.parents) if os.path.lexists(folder / ".git"))
    root = next(checkouts, os.environ.get("GITHUB_WORKSPACE"))
    if not root or f"-packages{os.sep}" in filename or not file.is_relative_to(root):
        return None
    return file.relative_to(root).as_posix()


@functools.cache
def _statements(filename: str) -> tuple[_Statement, ...]:
    """Each comes before those inside it. Empty if the source cannot be read."""
    # The tree's many objects must not set off a collection, which would change what is measured.
    with collector_paused(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            tree = ast.parse(Path(filename).read_bytes())
        except (OSError, SyntaxError, ValueError):
            return ()
        statements = tuple(_inside(tree, "", Counter()))
        del tree
    return statements


def _inside(node: ast.AST, scope: str, seen: Counter[tuple[str, str]]) -> Iterator[_Statement]:
    for child in (child for field in _BLOCKS for child in getattr(node, field, ())):
        if isinstance(child, (*_FUNCTIONS, ast.ClassDef)):
            name = f"{scope}.{child.name}".lstrip(".")
            # A compiled function runs its whole graph on its first line.
            first = min(each.lineno for each in (child, *child.decorator_list))
            yield _Statement(first, child.lineno, name, "", False)
            yield from _inside(child, name, seen)
        elif isinstance(child, ast.stmt):
            label = _label(child)
            seen[scope, label] += 1
            if (count := seen[scope, label]) > 1:
                label = f"{label} #{count}"
            last, is_helper = child.end_lineno or child.lineno, _only_returns(node)
            yield _Statement(child.lineno, last, scope or "<module>", label, is_helper)
            if hasattr(child, "body") or isinstance(child, ast.Match):
                yield from _inside(child, scope, seen)
        else:  # an `except` or a `case`
            yield from _inside(child, scope, seen)


def _only_returns(node: ast.AST) -> bool:
    # A module's forward is called from many places, and is the place itself.
    if not isinstance(node, _FUNCTIONS) or node.name.startswith("forward") or len(node.body) > 2:
        return False
    has_docstring = ast.get_docstring(node, clean=False) is not None
    return isinstance(node.body[-1], ast.Return) and len(node.body) == 1 + has_docstring


def _label(statement: ast.stmt) -> str:
    """What it assigns and its outermost call. Arguments are left out, since changes edit them."""
    value = getattr(statement, "value", None)
    nodes = ast.walk(value) if value and not isinstance(value, _NO_CALL_INSIDE) else (value,)
    called = next((_dotted(node.func) for node in nodes if isinstance(node, ast.Call)), "")
    if isinstance(statement, ast.Assign):
        return f"{_dotted(statement.targets[0])} = {called or '...'}"
    if isinstance(statement, (ast.AnnAssign, ast.AugAssign)):
        return f"{_dotted(statement.target)} = {called or '...'}"
    if isinstance(statement, ast.Expr):
        return f"{called}{_name_given(statement.value)}" or "..."
    return f"{type(statement).__name__.lower()} {called}".rstrip()


def _name_given(value: ast.expr) -> str:
    """What `register_buffer` or `setattr` assigns, which its target would say in an assignment."""
    arguments = value.args[:2] if isinstance(value, ast.Call) else ()
    texts = (each.value for each in arguments if isinstance(each, ast.Constant))
    return next(
        (f"({text})" for text in texts if isinstance(text, str) and text.isidentifier()), ""
    )


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    if isinstance(node, ast.Call):
        return f"{_dotted(node.func)}()"
    if isinstance(node, ast.Subscript):
        return f"{_dotted(node.value)}[]"
    if isinstance(node, (ast.Tuple, ast.List)):
        return ", ".join(map(_dotted, node.elts))
    return "(...)"
