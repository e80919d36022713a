"""Compiles a file with a call before each watched statement. No line's number changes."""

import ast
from collections.abc import Mapping
from types import CodeType

from pytest_memprofile._line_log.statements import is_preamble, statements

MARKER = "__memprofile_ran__"  # a dunder is not mangled in a class, nor taken by `import *`


def instrumented(source: bytes, path: str, slots: Mapping[int, int]) -> CodeType:
    """Before the first statement on each line of `slots`, the marker is called with its slot."""
    tree, left = ast.parse(source, path), dict(slots)
    for statement in statements(tree):
        node = statement.node
        if statement.in_kernel or statement.line not in left:
            continue
        call = _parsed(f"{MARKER}({left.pop(statement.line)})", statement.line)
        if isinstance(node, ast.stmt):
            statement.block.insert(statement.block.index(node), call)
        else:  # an `except` or a `case` runs when it is entered
            node.body.insert(0, call)
    # As a global, the marker goes with a function that is pickled by value.
    for position, node in enumerate(tree.body):
        if not is_preamble(node):
            taking = f"from pytest_memprofile._line_log.marks import line_ran as {MARKER}"
            tree.body.insert(position, _parsed(taking, node.lineno))
            break
    return compile(tree, path, "exec", dont_inherit=True)


def _parsed(text: str, line: int) -> ast.stmt:
    return ast.increment_lineno(ast.parse(text).body[0], line - 1)
