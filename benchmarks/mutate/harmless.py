"""Edits that change no allocation. Each gives up on a function whose meaning it might change."""

import ast
import random
import re
from collections import Counter
from collections.abc import Collection

from benchmarks.mutate.source import Definition, definitions, parse

_FACTORY = re.compile(r"torch\.(empty|zeros|ones|full|arange)")
_NEEDS_ITS_FRAME = {"super", "locals", "vars", "_getframe", "currentframe"}


def rename(node: Definition, block: list[ast.stmt]) -> bool:
    """Its callers reach it through the old name."""
    if node.decorator_list:
        return False
    old, node.name = node.name, f"renamed_{node.name.strip('_')}_{node.lineno}"
    block.insert(block.index(node) + 1, parse(f"{old} = {node.name}").body[0])
    return True


def move(node: Definition, block: list[ast.stmt]) -> bool:
    """Past the plain functions that follow it."""
    start = end = block.index(node)
    while end + 1 < len(block) and _are_independent(node, block[end + 1]):
        end += 1
    block.insert(end, block.pop(start))
    return end > start


def _are_independent(node: Definition, other: ast.stmt) -> bool:
    if not isinstance(other, Definition) or node.decorator_list or other.decorator_list:
        return False
    return node.name != other.name and node.name not in _names(other.args)


def split(node: Definition, block: list[ast.stmt]) -> bool:
    """Its body becomes a function of its own, which it calls."""
    inside = list(ast.walk(node))
    parameters = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    # A parameter that is bound again would live longer, in the outer frame.
    bound = {n.id for n in inside if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)}
    suspends = any(isinstance(n, ast.Yield | ast.YieldFrom | ast.AsyncFunctionDef) for n in inside)
    if suspends or parameters & bound or _NEEDS_ITS_FRAME & _names(node):
        return False
    inner, call = parse("def _split_off(): pass\nreturn _split_off()").body
    start = ast.get_docstring(node) is not None
    inner.body, node.body[start:] = node.body[start:] or inner.body, [inner, call]
    return True


def reorder(node: Definition, block: list[ast.stmt]) -> bool:
    """Swaps two assignments that at most make a new tensor each."""
    for position, (first, second) in enumerate(zip(node.body, node.body[1:], strict=False)):
        if _is_plain(first) and _is_plain(second) and not _feeds(first, second):
            node.body[position : position + 2] = second, first
            return True
    return False


def _is_plain(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
        return False
    calls = (each for each in ast.walk(statement) if isinstance(each, ast.Call))
    is_simple = re.fullmatch(r"(self\.)?\w+", ast.unparse(statement.targets[0]))
    return bool(is_simple) and all(_FACTORY.fullmatch(ast.unparse(call.func)) for call in calls)


def _feeds(first: ast.Assign, second: ast.Assign) -> bool:
    targets = [_names(each.targets[0]) for each in (first, second)]
    read = _names(first.value) | _names(second.value)
    # An attribute may be a property that reads what the other assigns, but hardly as a size.
    if all(isinstance(each.value, ast.Call) for each in (first, second)):
        read -= {"self"}
    return targets[0] == targets[1] or bool((targets[0] | targets[1]) & read)


def _names(node: ast.AST) -> set[str]:
    named = (each for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute))
    return {each.id if isinstance(each, ast.Name) else each.attr for each in named}


EDITS = (rename, move, split, reorder)


def edited(source: str, lines: Collection[int], draw: random.Random) -> tuple[str, Counter[str]]:
    """Makes one edit to each function that begins on one of `lines`, and lays the file out anew."""
    tree, made = parse(source), Counter[str]()
    # Inner functions first, since a split gives them another parent.
    for _, node, parent in reversed(list(definitions(tree))):
        if node.lineno in lines:
            blocks = (getattr(parent, name, ()) for name in ("body", "orelse", "finalbody"))
            block = next(block for block in blocks if node in block)
            order = draw.sample(EDITS, len(EDITS))
            if edit := next((edit for edit in order if edit(node, block)), None):
                made[edit.__name__] += 1
    return ast.unparse(tree), made
