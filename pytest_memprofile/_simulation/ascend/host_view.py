"""Device memory is host memory, so a CPU tensor can look at the same bytes."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from pytest_memprofile._simulation.ascend.library import LARGE_FLOAT, LARGE_INTEGER, driver

_FIRST_ADDRESS, _ADDRESS_SPACE = 64, 2**57
_CPU = torch.device("cpu")


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def is_large(tensor: Tensor) -> bool:
    return tensor.numel() >= (LARGE_FLOAT if tensor.dtype.is_floating_point else LARGE_INTEGER)


def on_host(value: Any) -> Any:
    """An operator's argument, for its CPU kernel. Like a captured graph, it keeps nothing alive."""
    if isinstance(value, Tensor):
        return value if value.is_cpu else _view(value)
    if type(value) in (list, tuple):
        return type(value)(map(on_host, value))
    if isinstance(value, torch.device):
        return _CPU
    return value


def zero(tensor: Tensor) -> None:
    """Touches no page that it need not. For a CPU view whose elements lie side by side."""
    driver().memprofile_zero(tensor.data_ptr(), tensor.numel() * tensor.element_size())


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.numel() == _span(tensor)


def overlap(first: Tensor, second: Tensor) -> bool:
    start, other = first.data_ptr(), second.data_ptr()
    if start < other:
        return other < start + _span(first) * first.element_size()
    return start < other + _span(second) * second.element_size()


def _span(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return sum((size - 1) * stride for size, stride in steps) + 1 if tensor.numel() else 0


def _view(tensor: Tensor) -> Tensor:
    offset = max(tensor.data_ptr() - _FIRST_ADDRESS, 0) // tensor.element_size()
    view = _all_memory(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)
    if tensor.is_neg():
        view = torch._neg_view(view)
    return view.conj() if tensor.is_conj() else view


@functools.cache
def _all_memory(dtype: torch.dtype) -> Tensor:
    storage = torch._C._construct_storage_from_data_pointer(_FIRST_ADDRESS, _CPU, _ADDRESS_SPACE)
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, (0,))  # type: ignore
