"""Small questions about tensors, answered without allocating."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn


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


def address_of(tensor: torch.Tensor) -> int:
    """Where its storage begins; 0 for sparse, meta and other tensors that have none."""
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (RuntimeError, NotImplementedError):
        return 0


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


def modules_in(value: object, depth: int = 2) -> dict[str, nn.Module]:
    """The models that an engine of any kind is made of, by the name they go by in it."""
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
