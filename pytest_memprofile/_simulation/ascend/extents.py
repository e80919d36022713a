"""Where a tensor lies in the virtual NPU's memory."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from pytest_memprofile._simulation.ascend.library import LARGE_FLOAT, LARGE_INTEGER, driver


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def is_large(tensor: Tensor) -> bool:
    return tensor.numel() >= (LARGE_FLOAT if tensor.dtype.is_floating_point else LARGE_INTEGER)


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
