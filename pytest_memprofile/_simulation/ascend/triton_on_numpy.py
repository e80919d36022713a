"""Runs the Triton kernels that track an engine's requests as plain Python over NumPy.

A step of 256 requests takes Triton's interpreter seconds, nearly all in checking types. Here a
scalar is a Python number and a block is an array. Signed integers are 64 bits wide until stored.
A kernel that needs anything else has its stores undone, and is left to the interpreter.
"""

import ast
import ctypes
import functools
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.jit import JITFunction

# What clears or copies KV blocks and Mamba's states reaches them by address, so its name must tell.
MOVES_CACHE = re.compile(r"kv_blocks|precopy|memcpy|copy_runs|^_copy_\w*state")

_FIRST_ADDRESS, _ADDRESS_SPACE = 64, 2**57
_STORED_AS = {
    "int1": "bool",
    "fp32": "float32",
    "fp64": "float64",
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_state = SimpleNamespace(program=(0, 0, 0), grid=(1, 1, 1), overwritten=[])
_left_to_interpreter: set[Callable[..., Any]] = set()


class Pointer:
    """To one element or to a block of them, by index in all of memory."""

    __slots__ = ("index", "memory")
    __array_ufunc__ = None  # so that `offsets + pointer` comes here

    def __init__(self, memory: Any, index: Any) -> None:
        self.memory, self.index = memory, index

    def __add__(self, offset: Any) -> "Pointer":
        return Pointer(self.memory, self.index + offset)

    __radd__ = __add__

    def __sub__(self, offset: Any) -> "Pointer":
        return Pointer(self.memory, self.index - offset)

    def __getitem__(self, axes: Any) -> "Pointer":
        return Pointer(self.memory, self.index[axes])


def argument(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        name = str(value.dtype).removeprefix("torch.")
        return _pointer(value.data_ptr(), name) if name in _STORED_AS.values() else NotImplemented
    return _plain(value)


def run(function: Callable[..., Any], grid: Sequence[int], arguments: dict[str, Any]) -> bool:
    """False if it could not, in which case memory is as it was."""
    if function in _left_to_interpreter or any(v is NotImplemented for v in arguments.values()):
        return False
    _state.grid = tuple(grid)
    try:
        program = _translated(function)
        for _state.program in itertools.product(*map(range, grid)):
            program(**arguments)
    except Exception:
        for memory, index, values in reversed(_state.overwritten):
            memory[index] = values
        _left_to_interpreter.add(function)
    finally:
        _state.overwritten.clear()
    return function not in _left_to_interpreter


@functools.cache
def _translated(function: Any) -> Callable[..., Any]:
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    known = function.__globals__ | inspect.getclosurevars(function).nonlocals
    names = {name: _plain(known[name]) for name in used & known.keys()} | _HELPERS
    tree = ast.fix_missing_locations(_AsPython().visit(tree))
    exec(compile(tree, function.__code__.co_filename, "exec"), names)
    translated: Callable[..., Any] = names[function.__name__]
    return translated


def _plain(value: Any) -> Any:
    if isinstance(value, tl.constexpr):
        return _plain(value.value)
    if isinstance(value, JITFunction) and MOVES_CACHE.search(value.fn.__name__):
        return lambda *_, **__: None
    if isinstance(value, JITFunction):
        return lambda *args, **kwargs: _translated(value.fn)(*args, **kwargs)
    if value is tl:
        return _LANGUAGE
    is_extension = isinstance(value, ModuleType) or hasattr(value, "__triton_builtin__")
    return None if is_extension else value


class _AsPython(ast.NodeTransformer):
    """Rewrites the operators that mean one thing to Triton, and another to Python or NumPy."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list, node.returns = [], None
        for formal in node.args.args:
            formal.annotation = None
        return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:  # an array would change in place
        value = ast.BinOp(ast.Name(ast.unparse(node.target), ast.Load()), node.op, node.value)
        return ast.Assign([node.target], self.visit(value))

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        helper = {ast.FloorDiv: "_quotient", ast.Mod: "_remainder"}.get(type(node.op))
        return _call(helper, node.left, node.right) if helper else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("_invert", node.operand) if isinstance(node.op, ast.Invert) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "to":
            return ast.Call(
                ast.Name("_cast", ast.Load()), [node.func.value, *node.args], node.keywords
            )
        return node


def _call(helper: str, *operands: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(helper, ast.Load()), list(operands), [])


def _quotient(dividend: Any, divisor: Any) -> Any:
    """Towards zero, as in C."""
    return (dividend - _remainder(dividend, divisor)) // divisor


def _remainder(dividend: Any, divisor: Any) -> Any:
    if type(dividend) is int and type(divisor) is int and dividend >= 0 and divisor > 0:
        return dividend % divisor
    return _value(np.fmod(dividend, divisor))


def _invert(value: Any) -> Any:
    return not value if type(value) is bool else ~value


def _value(result: Any) -> Any:
    return result.item() if result.ndim == 0 else result


@functools.cache
def _all_memory(dtype: str) -> Any:
    everything = (ctypes.c_char * _ADDRESS_SPACE).from_address(_FIRST_ADDRESS)
    return np.frombuffer(memoryview(everything), dtype)


def _pointer(address: Any, dtype: str) -> Pointer:
    memory = _all_memory(dtype)
    return Pointer(memory, (address - _FIRST_ADDRESS) // memory.itemsize)


def _widened(block: Any) -> Any:
    is_narrow = block.dtype.kind in "iu" and block.dtype != np.uint32  # which is used for its bits
    return block.astype(np.int64) if is_narrow else block


def _cast(value: Any, dtype: Any) -> Any:
    if dtype.is_ptr():
        return _pointer(value, _STORED_AS[dtype.element_ty.name])
    if type(value) is int and dtype is tl.int64:
        return value
    if dtype.name == "uint64" or (dtype.name == "uint32" and np.ndim(value) == 0):
        raise NotImplementedError("arithmetic that wraps around")
    return _value(_widened(np.asarray(value).astype(_STORED_AS[dtype.name])))


def _load(pointer: Pointer, mask: Any = None, other: Any = None, **_hints: Any) -> Any:
    memory, index = pointer.memory, pointer.index
    if type(index) is int and (mask is None or mask is True):
        return memory.item(index)
    if mask is None:
        return _value(_widened(memory[index]))
    index, mask = _alike(index, mask)
    block = np.zeros(index.shape, memory.dtype)
    if other is not None:
        block[...] = np.asarray(other).astype(memory.dtype)
    block[mask] = memory[index[mask]]
    return _value(_widened(block))


def _store(pointer: Pointer, value: Any, mask: Any = None, **_hints: Any) -> None:
    memory, index = pointer.memory, pointer.index
    values = np.asarray(value).astype(memory.dtype)
    if mask is not None:
        index, mask = _alike(index, mask)
        if values.ndim:
            values = np.broadcast_to(values, index.shape)[mask]
        index = index[mask]
    old = memory[index]
    if (old != values).any():  # or zeros copied over zeros would cost the host their pages
        _state.overwritten.append((memory, index, old))
        memory[index] = values


def _alike(index: Any, mask: Any) -> Sequence[Any]:
    index, mask = np.asarray(index), np.asarray(mask, bool)
    return (index, mask) if index.shape == mask.shape else np.broadcast_arrays(index, mask)


def _atomic(operation: Any) -> Callable[..., None]:
    """It does not give the old values, so a kernel that uses them is left to the interpreter."""

    def update(pointer: Pointer, value: Any, mask: Any = True, **_hints: Any) -> None:
        memory, (index, mask) = pointer.memory, _alike(pointer.index, mask)
        values = np.broadcast_to(np.asarray(value).astype(memory.dtype), index.shape)[mask]
        cells, at = np.unique(index[mask], return_inverse=True)
        updated = memory[cells]  # `at` would copy all of memory
        operation.at(updated, at, values)
        _store(Pointer(memory, cells), updated)

    return update


def _of_numpy(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: _value(np.asarray(function(*args, **kwargs)))


def _of_two(scalars: Any, blocks: Any) -> Callable[..., Any]:
    on_blocks = _of_numpy(blocks)
    return lambda a, b: scalars(a, b) if type(a) is int and type(b) is int else on_blocks(a, b)


def _full(shape: Sequence[int], value: Any, dtype: Any) -> Any:
    return _cast(np.full(shape, value), dtype)


_LANGUAGE = SimpleNamespace(
    **{name: value for name, value in vars(tl).items() if isinstance(value, tl.dtype)},
    pointer_type=functools.cache(tl.pointer_type),
    constexpr=lambda value: value,
    program_id=lambda axis: _state.program[axis],
    num_programs=lambda axis: _state.grid[axis],
    load=_load,
    store=_store,
    cast=_cast,
    atomic_add=_atomic(np.add),
    atomic_or=_atomic(np.bitwise_or),
    arange=functools.cache(lambda start, end: np.arange(start, end, dtype=np.int64)),
    full=_full,
    zeros=lambda shape, dtype: _full(shape, 0, dtype),
    zeros_like=lambda value: value * 0,
    minimum=_of_two(min, np.minimum),
    maximum=_of_two(max, np.maximum),
    cdiv=lambda dividend, divisor: _quotient(dividend + divisor - 1, divisor),
    gather=np.take_along_axis,
    cumsum=lambda block, axis=0: np.cumsum(block, axis),
    **{name: _of_numpy(getattr(np, name)) for name in ("where", "sum", "min", "max", "abs")},
    **dict.fromkeys(("range", "static_range"), lambda *bounds, **_hints: range(*bounds)),
    **dict.fromkeys(("multiple_of", "max_contiguous"), lambda value, _: value),
    **dict.fromkeys(("debug_barrier", "static_assert"), lambda *_: None),
)
_HELPERS = {helper.__name__: helper for helper in (_quotient, _remainder, _invert, _cast)}
