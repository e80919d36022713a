"""A stand-in driver's memory is the host's, so a CPU tensor can look at the same bytes."""

import functools
from typing import Any

import torch
from torch import Tensor

_FIRST_ADDRESS, _ADDRESS_SPACE = 64, 2**57
_CPU = torch.device("cpu")


def on_host(value: Any) -> Any:
    """An operator's argument, for its CPU kernel. Like a captured graph, it keeps nothing alive."""
    if isinstance(value, Tensor):
        return value if value.is_cpu else _view(value)
    if type(value) in (list, tuple):
        return type(value)(map(on_host, value))
    if isinstance(value, torch.device):
        return _CPU
    return value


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
