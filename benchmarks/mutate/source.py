"""Finds the functions of a source file, and writes a mutant's lines at the start of some."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

Definition = ast.FunctionDef | ast.AsyncFunctionDef

_WORKER = "vllm_ascend/worker/worker.py"
# It interprets the text of kernels' dispatch functions, and refuses all but assignments there.
_INTERPRETER, _READS = "vllm/model_executor/warmup/jit_warmup.py", "inspect.getsource(source_fn)"
ALWAYS_CHANGED = (_WORKER, _INTERPRETER)
_PHASES = {
    "NPUWorker.init_device": "init",
    "NPUWorker.load_model": "load",
    "NPUWorker.determine_available_memory": "profile_run",
    "NPUWorker.initialize_from_config": "kv_cache",
    "NPUWorker.compile_or_warm_up_model": "warm_up",
    "NPUWorker.execute_model": "forward",
    "NPUWorker.sample_tokens": "sampler",
    "NPUWorker.sleep": "sleep",
    "NPUWorker.wake_up": "sleep",
    "NPUWorker.shutdown": "close",
}
_MUTANT = (
    "if _mutants.is_traced(): _mutants.in_graph({0})",
    "elif _mutants.is_due({0}):",
    "    with _mutants.real_tensors(): "
    "_mutants.take({0}, _mutants.torch.empty(**_mutants.wanted({0})))",
)
_ALLOCATES = re.compile(r"_mutants\.(?:in_graph|take)\((\d+)")
_KERNEL = re.compile(r"\b(\w*jit|script|constexpr_function|builtin)\b")


@dataclass(frozen=True, order=True)
class Function:
    file: str  # from the folder that holds the packages
    line: int  # in the release
    name: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} {self.name}"


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def definitions(node: ast.AST, scope: str = "") -> Iterator[tuple[str, Definition, ast.AST]]:
    """Each function's name, its definition, and the node that holds it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Definition | ast.ClassDef):
            if isinstance(child, Definition):
                yield f"{scope}{child.name}", child, node
            yield from definitions(child, f"{scope}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from definitions(child, scope)


def is_kernel(definition: Definition) -> bool:
    """Triton, Numba and TorchScript compile it, and cannot call Python."""
    return any(_KERNEL.search(ast.unparse(each)) for each in definition.decorator_list)


def mutated(file: str, source: str, numbers: Mapping[int, int]) -> str:
    """`numbers` gives a mutant's number by its function's line. The worker's phases are marked."""
    if file == _INTERPRETER:
        source = source.replace(_READS, f"_mutants.as_released({_READS})")
    tree, lines = parse(source), source.split("\n")
    first = next(node for node in tree.body if not _is_preamble(node))
    before = [(_start(first), ["import _mutants"])]
    for name, node, _ in definitions(tree):
        if file == _WORKER and name in _PHASES:
            before.append((_start(node), [f"@_mutants.phase({_PHASES[name]!r})"]))
        if node.lineno in numbers:
            new = [line.format(numbers[node.lineno]) for line in _MUTANT]
            body = node.body[_is_preamble(node.body[0]) :]
            if not body:  # its docstring has to stay first
                body, new = node.body, [ast.unparse(node.body[0].value), *new]
            before.append((_start(body[0]), new))
    # From the end, so that the positions still to come stay true.
    for (number, column), new in sorted(before, key=lambda each: each[0])[::-1]:
        text = lines[number - 1].encode()
        head, rest = text[:column].decode(), text[column:].decode()
        indent = head[: len(head) - len(head.lstrip())] + ("    " if head.strip() else "")
        kept = [head.rstrip()] if head.strip() else []  # the body was on the line of its `def`
        lines[number - 1] = "\n".join([*kept, *(f"{indent}{line}" for line in (*new, rest))])
    return "\n".join(lines)


def allocating_lines(file: str, source: str) -> Iterator[tuple[int, str]]:
    """Each mutant's number, with a `path:line` on which it allocates."""
    for line, text in enumerate(source.split("\n"), 1):
        if found := _ALLOCATES.search(text):
            yield int(found[1]), f"{file}:{line}"


def _is_preamble(node: ast.stmt) -> bool:
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant or (isinstance(node, ast.ImportFrom) and node.module == "__future__")


def _start(node: ast.stmt) -> tuple[int, int]:
    decorators = getattr(node, "decorator_list", ())
    return (decorators[0] if decorators else node).lineno, node.col_offset
