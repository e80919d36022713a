"""Decides, operator by operator, between computing and only allocating."""

import functools
import mmap
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from pytest_memprofile._meters.native import library as native
from pytest_memprofile._simulation.generic.dry_run.blank import Layout, blank
from pytest_memprofile._simulation.generic.dry_run.shapes import on_meta, result_layouts
from pytest_memprofile._simulation.host_guard import host_guard

# Smaller tensors are computed, since control flow may read them. It mostly reads integers.
_LARGE_FLOAT = 2**16
_LARGE_INTEGER = 2**21

_aten = torch.ops.aten
_SHAPED_BY_META = ("aten", "prims")
_METADATA_ONLY = (_aten.set_, _aten.resize_, _aten._unsafe_view, _aten._local_scalar_dense)
# These give zeros at any size: the kernel that would fill the result may be left out.
_EMPTY = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty)
_INDEX_BYTES = 8
_CPU_KEYS = ("CPU", "CompositeExplicitAutograd")

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def is_large(tensor: torch.Tensor | Layout) -> bool:
    limit = _LARGE_FLOAT if tensor.dtype.is_floating_point else _LARGE_INTEGER
    return torch.Size(tensor.shape).numel() >= limit


class ShapesOnly(TorchDispatchMode):
    """An operator that reads or makes a large tensor returns zeros, and writes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._guard = host_guard()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):  # under inference_mode these arrive whole
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if _moves_no_data(func):
            return func(*args, **kwargs)
        tensors = list(_find(torch.Tensor, (*args, *kwargs.values())))
        if not _on_cpu(tensors, kwargs):
            return func(*args, **kwargs)
        large = any(map(is_large, tensors))
        if func.namespace == "c10d":
            return _collective(func, args, kwargs) if large else func(*args, **kwargs)
        if func.namespace not in _SHAPED_BY_META:
            return self._custom(func, args, kwargs, tensors)
        if func._schema.is_mutable:
            return self._in_place(func, args, kwargs, large)
        return self._functional(func, args, kwargs, tensors, large)

    def _functional(
        self, func: Any, args: Arguments, kwargs: Keywords, tensors: list[torch.Tensor], large: bool
    ) -> Any:
        if large and func is _aten.index.Tensor:
            args = (args[0], self._masks_as_indices(func, args[1]))
        try:
            layouts = result_layouts(func, args, kwargs)
        except (RuntimeError, TypeError):
            # It needs values, or its arguments are wrong, in which case the real one says so best.
            sizes = (t.numel() * max(t.itemsize, _INDEX_BYTES * t.dim()) for t in tensors)
            self._guard.admit(func, max(sizes, default=0))
            return func(*args, **kwargs)
        results = list(_find(Layout, [layouts]))
        if results and (large or func.overloadpacket in _EMPTY or any(map(is_large, results))):
            return _allocate(layouts)
        self._guard.admit(func, sum(layout.span_bytes for layout in results))
        return func(*args, **kwargs)

    def _masks_as_indices(self, func: Any, indices: list[Any]) -> list[Any]:
        """A mask's values give the result's shape, and those of the indexed tensor do not."""
        expanded: list[Any] = []
        for index in indices:
            if index is not None and index.dtype == torch.bool:
                self._guard.admit(func, index.numel() * index.dim() * _INDEX_BYTES)
                with native.scope(on_host=True):
                    expanded += index.nonzero(as_tuple=True)
            else:
                expanded.append(index)
        return expanded

    def _in_place(self, func: Any, args: Arguments, kwargs: Keywords, large: bool) -> Any:
        written = _written(func, args, kwargs)
        targets = list(_find(torch.Tensor, written))
        if any(formal.is_out for formal in func._schema.arguments):
            large |= _resize_outputs(func, args, kwargs, targets)
        returned = len(func._schema.returns)
        if large and returned in (0, len(written)):
            return None if not returned else written[0] if returned == 1 else tuple(written)
        self._guard.admit(func, sum(map(_pages_touched, targets)))
        return func(*args, **kwargs)

    def _custom(
        self, func: Any, args: Arguments, kwargs: Keywords, tensors: list[torch.Tensor]
    ) -> Any:
        """One written in Python is followed inside. A compiled kernel really runs."""
        if not tensors or not _has_kernel(func, DispatchKey.CPU, computed=True):
            return func(*args, **kwargs)
        if not _written_in_python(func):
            sizes = [*map(_pages_touched, _find(torch.Tensor, _written(func, args, kwargs)))]
            self._guard.admit(func, sum(sizes) or max(tensor.nbytes for tensor in tensors))
        with self:
            return func.redispatch(torch._C.DispatchKeySet(DispatchKey.CPU), *args, **kwargs)


def _has_kernel(func: Any, key: DispatchKey, *, computed: bool = False) -> bool:
    name = func.name()
    if not torch._C._dispatch_has_kernel(name):
        return False
    if computed:
        return torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, key.name)
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


@functools.cache
def _is_composite(func: Any) -> bool:
    composite = _has_kernel(func, DispatchKey.CompositeImplicitAutograd)
    return composite and not _has_kernel(func, DispatchKey.CPU)


@functools.cache
def _moves_no_data(func: Any) -> bool:
    return (
        func.is_view or torch.Tag.inplace_view in func.tags or func.overloadpacket in _METADATA_ONLY
    )


@functools.cache
def _written_in_python(func: Any) -> bool:
    registered = (f"{func.namespace}/{func.name().partition('::')[2]}/{key}" for key in _CPU_KEYS)
    return any(name in torch.library._impls for name in registered)


def _find(kind: type, values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, kind):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _find(kind, value)


def _on_cpu(tensors: list[torch.Tensor], kwargs: Keywords) -> bool:
    if (device := kwargs.get("device")) is not None:
        return bool(torch.device(device).type == "cpu")
    return all(tensor.is_cpu and tensor.layout == torch.strided for tensor in tensors)


def _allocate(result: Any) -> Any:
    if isinstance(result, Layout):
        return blank(result)
    return type(result)(map(_allocate, result)) if isinstance(result, (list, tuple)) else result


def _written(func: Any, args: Arguments, kwargs: Keywords) -> list[Any]:
    return [
        args[place] if place < len(args) else kwargs.get(formal.name)
        for place, formal in enumerate(func._schema.arguments)
        if formal.alias_info and formal.alias_info.is_write
    ]


def _resize_outputs(func: Any, args: Arguments, kwargs: Keywords, outs: list[torch.Tensor]) -> bool:
    """Give empty `out=` tensors their shape, as the operator would. Says if any became large."""
    if all(out.numel() for out in outs):
        return False
    try:
        shaped = list(_find(torch.Tensor, [on_meta(func, args, kwargs)]))
    except RuntimeError:
        return False
    for out, result in zip(outs, shaped, strict=False):
        if not out.numel():
            out.set_(blank(Layout.of(result)))  # type: ignore[call-overload]
    return any(map(is_large, shaped))


def _pages_touched(tensor: torch.Tensor) -> int:
    """A thin slice of a large tensor touches a page for each of its rows."""
    row = tensor.shape[-1] if tensor.dim() and tensor.stride(-1) == 1 else 1
    rows = tensor.numel() // max(row, 1)
    return min(Layout.of(tensor).span_bytes, tensor.nbytes + rows * mmap.PAGESIZE)


def _collective(func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """The ranks still meet, but exchange nothing."""
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.new_empty(0), (args, kwargs))
    return func(*args, **kwargs)
