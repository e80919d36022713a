"""Small questions about tensors, answered without allocating."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import nn

_OUR_PACKAGE = __name__.partition(".")[0]
_MOST_RESULTS = 256
_BY_ROW, _BY_COLUMN = (
    ("crow_indices", "col_indices", "values"),
    ("ccol_indices", "row_indices", "values"),
)
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: _BY_ROW,
    torch.sparse_bsr: _BY_ROW,
    torch.sparse_csc: _BY_COLUMN,
    torch.sparse_bsc: _BY_COLUMN,
}


def first_tensor(value: object) -> torch.Tensor | None:
    """The value itself, or the first tensor among its items."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, (tuple, list)):
        for item in value:
            if isinstance(item, torch.Tensor):
                return item
    return None


def tensors_in(result: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    """Those that a function returns: by themselves, or in plain containers."""
    if issubclass(type(result), torch.Tensor):
        yield result
    elif depth and issubclass(type(result), (tuple, list, dict)):
        for item in islice(result.values() if isinstance(result, dict) else result, _MOST_RESULTS):
            yield from tensors_in(item, depth - 1)


def address_of(tensor: torch.Tensor) -> int:
    """Where its storage begins; 0 for sparse, meta and other tensors that have none."""
    if type(tensor).__name__ == "FakeTensor":  # a compiler's, which warns when asked
        return 0
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (RuntimeError, NotImplementedError):
        return 0


def is_weak(tensor: torch.Tensor) -> bool:
    """Whether it only points at another's memory, as those that vLLM keeps of a graph do."""
    package = {"cuda": "torch", "npu": "torch_npu"}.get(tensor.device.type)
    owns = package and getattr(sys.modules[package]._C, "_has_Standard_Deleter", None)
    return not owns(tensor.untyped_storage()._cdata) if owns else False


def describe(tensor: torch.Tensor) -> str:
    shape = "nested" if tensor.is_nested else list(tensor.shape)
    return f"{shape} {str(tensor.dtype).removeprefix('torch.')}"


def storages_of(modules: Iterable[nn.Module], device_type: str) -> dict[int, int]:
    """The size of each parameter's and buffer's storage on that kind of device, by address."""
    return {
        address: tensor.untyped_storage().nbytes()
        for module in modules
        for tensor in (*module.parameters(), *module.buffers())
        if not nn.parameter.is_lazy(tensor)
        and tensor.device.type == device_type
        and (address := address_of(tensor))
    }


def storages_in(objects: Iterable[object], device_type: str) -> dict[int, int]:
    """The same for any tensors: their gradients too, and sparse, wrapped and packed ones."""
    sizes: dict[int, int] = {}
    for value in objects:
        if issubclass(type(value), torch.Tensor):
            for part in _dense_parts(value):
                if part.device.type == device_type and (address := address_of(part)):
                    sizes[address] = part.untyped_storage().nbytes()
        elif type(value) is torch.ScriptObject:
            sizes[id(value)] = _packed_bytes(value, device_type)
    return sizes


def _dense_parts(tensor: Any) -> Iterator[torch.Tensor]:
    if nn.parameter.is_lazy(tensor):
        return
    if tensor.is_leaf and tensor.grad is not None:
        yield from _dense_parts(tensor.grad)
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _dense_parts(getattr(tensor, name))
    elif tensor.layout in _SPARSE_PARTS:
        yield from (getattr(tensor, name)() for name in _SPARSE_PARTS[tensor.layout])
    else:
        yield tensor


def _packed_bytes(packed: Any, device_type: str) -> int:
    """A quantised layer's weights are in a library's own memory. Its saved state has their size."""
    if not packed._has_method("__getstate__"):
        return 0
    pending, total = [packed.__getstate__()], 0
    while pending:
        value = pending.pop()
        if isinstance(value, (tuple, list)):
            pending += value
        elif isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
            total += value.numel() * value.itemsize if value.device.type == device_type else 0
        elif isinstance(value, torch.ScriptObject):
            total += _packed_bytes(value, device_type)
    return total


def modules_in(value: object, depth: int = 2) -> dict[str, nn.Module]:
    """The models that an engine of any kind is made of, by the name they go by in it."""
    if type(value).__module__.startswith(_OUR_PACKAGE):  # a handle of another instance
        return {}
    if isinstance(value, nn.Module):
        return {"": value}
    parts: Mapping[Any, object]
    if isinstance(value, (tuple, list)):
        parts = dict(enumerate(value))
    else:
        parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return {
        f"{name}.{inner}".rstrip("."): module
        for name, part in (parts.items() if depth else ())
        for inner, module in modules_in(part, depth - 1).items()
    }


def saved_by_autograd(tensor: torch.Tensor, visited: set[Any]) -> Iterator[torch.Tensor]:
    """The tensors that the graph behind this one keeps for a backward pass."""
    pending: list[Any] = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        pending.extend(parent for parent, _ in node.next_functions)
        # The raw form, since unpacking a checkpointed tensor would compute it again.
        for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
            try:
                saved = getattr(node, name)
            except RuntimeError:  # freed by a backward pass
                continue
            for one in saved if isinstance(saved, tuple) else (saved,):
                if isinstance(data := getattr(one, "data", None), torch.Tensor):
                    yield data


def describe_inputs(args: Iterable[object], kwargs: Mapping[str, object]) -> str:
    values = (*args, *kwargs.values())
    return ", ".join(describe(value) for value in values if isinstance(value, torch.Tensor))
