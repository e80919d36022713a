"""What triton-ascend has and Triton's interpreter lacks: slices, sorting and bfloat16."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from pytest_memprofile._patching import Function, wrapping

_INTERPRETER = "triton.runtime.interpreter"


@functools.cache
def interpreted(function: Function) -> Function:
    _prepare_language()
    rewritten: Function = interpreter.FunctionRewriter(function).rewrite_ast()
    return rewritten


def extract_slice(ful: Any, offsets: Any, sizes: Any, strides: Any) -> Any:
    return _tensor(ful.handle.data[_window(offsets, sizes, strides)].copy(), ful.dtype)


def insert_slice(ful: Any, sub: Any, offsets: Any, sizes: Any, strides: Any) -> Any:
    data = ful.handle.data.copy()
    data[_window(offsets, sizes, strides)] = sub.handle.data
    return _tensor(data, ful.dtype)


def get_element(src: Any, indice: Sequence[Any]) -> Any:
    data = src.handle.data[tuple(map(_number, indice))].reshape(1)
    return tl.tensor(interpreter.TensorHandle(data, src.dtype), src.dtype)


def sort(ptr: Any, dim: int = -1, descending: bool = False) -> Any:
    data = np.sort(ptr.handle.data, axis=dim)
    return _tensor(np.flip(data, dim).copy() if descending else data, ptr.dtype)


def nearbyint(x: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(np.rint(x.handle.data), x.dtype), x.type)


def _tensor(data: Any, dtype: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _number(value: Any) -> int:
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else value.__index__())


def _window(*axes: Sequence[Any]) -> tuple[slice, ...]:
    numbers = zip(*(map(_number, axis) for axis in axes), strict=True)
    return tuple(slice(start, start + size * step, step) for start, size, step in numbers)


@functools.cache
def _prepare_language() -> None:
    """For good, since nothing is ever compiled. The interpreter does it again at every call."""
    interpreter._patch_lang(_tensor)  # it looks for `tl` among this module's globals
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # half the time
    for patch in (
        _any_block_size,
        _any_range,
        _boolean_comparisons,
        _wide_bfloat16,
        _any_width,
        _load,
        _store,
        _cast,
        _convert,
    ):
        patch.apply()


_core = tl.core  # as for `tl`


@wrapping("triton.language.core", "validate_block_shape")
def _any_block_size(_: Function, shape: Sequence[int]) -> int:
    """A block on an NPU need not be a power of two."""
    return math.prod(shape)


@wrapping("triton.language.semantic", "TritonSemantic.arange")
def _any_range(_: Function, semantic: Any, start: int, end: int, *, ret_ty: Any = None) -> Any:
    return _tensor(np.arange(start, end, dtype=np.int32), tl.int32)


@wrapping(_INTERPRETER, "InterpreterBuilder.binary_op")
def _boolean_comparisons(binary_op: Function, builder: Any, *operands: Any) -> Any:
    """The interpreter gives them their operands' type, and then cannot broadcast them."""
    result = binary_op(builder, *operands)
    if result.data.dtype == np.bool_:
        result.dtype = tl.int1
    return result


# The interpreter does integer arithmetic on a bfloat16's bits. Here it is a float32 until stored.
@wrapping(_INTERPRETER, "_get_np_dtype")
def _wide_bfloat16(numpy_dtype: Function, dtype: Any) -> Any:
    return np.dtype(np.float32) if dtype.scalar.is_bf16() else _numpy_dtype(numpy_dtype, dtype)


@wrapping(_INTERPRETER, "_validate_np_data_size")
def _any_width(validate: Function, data: Any, dtype: Any) -> bool:
    return bool(dtype.scalar.is_bf16() or validate(data, dtype))


def _numpy_dtype(original: Function, dtype: Any) -> Any:
    """Remembered, since the original builds a table at each call."""
    name = dtype.scalar.name
    if name not in _numpy_dtypes:
        _numpy_dtypes[name] = original(dtype.scalar)
    return _numpy_dtypes[name]


_numpy_dtypes: dict[str, Any] = {}


@wrapping(_INTERPRETER, "InterpreterBuilder.create_masked_load")
def _load(load: Function, builder: Any, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
    if not pointers.get_element_ty().is_bf16():
        return load(builder, pointers, mask, other, *rest)
    missing = np.zeros(pointers.data.shape, np.uint16) if other is None else _bits(other.data)
    bits = interpreter._interpreter.load(pointers.data, mask.data, missing, np.dtype(np.uint16))
    return interpreter.TensorHandle(_from_bits(bits), tl.bfloat16)


@wrapping(_INTERPRETER, "InterpreterBuilder.create_masked_store")
def _store(store: Function, builder: Any, pointers: Any, value: Any, *rest: Any) -> Any:
    if pointers.get_element_ty().is_bf16():
        value = interpreter.TensorHandle(_bits(value.data), tl.uint16)
    return store(builder, pointers, value, *rest)


@wrapping(_INTERPRETER, "InterpreterBuilder.cast_impl")
def _cast(_: Function, builder: Any, source: Any, dtype: Any) -> Any:
    data = source.data.astype(interpreter._get_np_dtype(dtype))
    rounded = _from_bits(_bits(data)) if dtype.scalar.is_bf16() else data
    return interpreter.TensorHandle(rounded, dtype.scalar)


@wrapping(_INTERPRETER, "InterpreterBuilder.create_fp_to_fp")
def _convert(convert: Function, builder: Any, source: Any, dtype: Any, rounding: Any) -> Any:
    if source.dtype.scalar.is_bf16():
        source = builder.cast_impl(source, tl.float32)
    if dtype.scalar.is_bf16():
        return builder.cast_impl(convert(builder, source, tl.float32, rounding), dtype)
    return convert(builder, source, dtype, rounding)


def _bits(data: Any) -> Any:
    wide = np.ascontiguousarray(data, np.float32).view(np.uint32)
    return ((wide + 0x7FFF + ((wide >> 16) & 1)) >> 16).astype(np.uint16)  # to nearest, ties even


def _from_bits(bits: Any) -> Any:
    return (bits.astype(np.uint32) << 16).view(np.float32)
