"""Tensors that read as zeros and cost the host nothing."""

import mmap
from collections.abc import Sequence
from typing import NamedTuple

import torch

from pytest_memprofile._meters.native import library as native

_MAP_NORESERVE = 0x4000  # Python names it from 3.13


class Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def on(self, device: str) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    @property
    def span_bytes(self) -> int:
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize


def blank(layout: Layout) -> torch.Tensor:
    size = layout.span_bytes
    if size < native.DRY_RUN_MAP_FROM:
        tensor = layout.on("cpu")
        tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        return tensor
    if native.library().mp_current_device() != native.HOST:
        with native.scope(untouched=True):
            return layout.on("cpu")
    # The host's own allocator may hand back used pages, and refuses more than the host has.
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
    return tensor.set_(storage, 0, layout.shape, layout.strides)
