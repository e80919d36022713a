"""The executable statements of a Python file."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

Node = ast.stmt | ast.ExceptHandler | ast.match_case

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
# Triton, TorchScript and their like compile a function's text, and Numba its bytecode.
_COMPILER = re.compile(r"n?jit|\w+_jit|script|script_method|script_if_tracing|prim_func")
_KERNEL_DECORATOR = re.compile(rf"{_COMPILER.pattern}|kernel|macro")


@dataclass(frozen=True)
class Statement:
    node: Node
    block: list[Node]  # the list that holds it
    depth: int
    in_function: bool
    in_kernel: bool  # another compiler runs it, so Python may never

    @property
    def line(self) -> int:
        node = self.node
        return node.pattern.lineno if isinstance(node, ast.match_case) else node.lineno

    @property
    def text(self) -> str:
        """What it says, whatever its layout and comments, and without the blocks under it."""
        own = (value for name, value in ast.iter_fields(self.node) if name not in _BLOCKS)
        return f"{self.depth} {type(self.node).__name__} {_dumped(list(own))}"


def statements(tree: ast.Module) -> list[Statement]:
    """In the order of their lines."""
    compiled = {
        each.id
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and _COMPILER.fullmatch(_last_name(call.func))
        for argument in call.args
        for each in ast.walk(argument)
        if isinstance(each, ast.Name)
    }
    has_numba = any(map(_imports_numba, ast.walk(tree)))  # it has too many ways to take a function

    def under(
        parent: ast.AST, depth: int, in_function: bool, compiles: bool
    ) -> Iterator[Statement]:
        for field in _BLOCKS:
            is_for_types = _last_name(getattr(parent, "test", None)) == "TYPE_CHECKING"
            block = [] if field == "body" and is_for_types else getattr(parent, field, [])
            for node in block:
                if _is_executable(node, in_function):
                    yield Statement(node, block, depth, in_function, compiles and in_function)
                is_kernel = isinstance(node, (*_FUNCTIONS, ast.ClassDef)) and (
                    node.name in compiled
                    or any(_KERNEL_DECORATOR.fullmatch(_last_name(d)) for d in node.decorator_list)
                )
                inside = in_function or isinstance(node, _FUNCTIONS)
                yield from under(node, depth + 1, inside, compiles or is_kernel)

    return list(under(tree, 0, False, has_numba))


def is_preamble(node: ast.AST) -> bool:
    """A docstring or a `__future__` import, before which nothing may come."""
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant or (isinstance(node, ast.ImportFrom) and node.module == "__future__")


def _is_executable(node: Node, in_function: bool) -> bool:
    if isinstance(node, ast.AnnAssign) and not node.value:
        return not in_function  # in a class it may make a field
    return not is_preamble(node) and not isinstance(node, (ast.Global, ast.Nonlocal))


def _last_name(node: ast.AST | None) -> str:
    if isinstance(node, ast.Call):
        return _last_name(node.func)
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _imports_numba(node: ast.AST) -> bool:
    names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
    names += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
    return any(name.partition(".")[0] == "numba" for name in names)


def _dumped(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_dumped, value))}]"
    return ast.dump(value) if isinstance(value, ast.AST) else repr(value)
