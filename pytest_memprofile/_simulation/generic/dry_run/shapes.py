"""What an operator would return, asked of its meta kernel."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from pytest_memprofile._simulation.generic.dry_run.blank import Layout

_META = torch.device("meta")
_REMEMBERED = 20_000

# Many meta kernels are written in Python, and every layer asks what the one before it did.
_answers: dict[Hashable, Any] = {}


def result_layouts(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The operator's result, with a Layout for each tensor. Raises if that depends on values."""
    question = (operator, torch.get_default_dtype(), _key(args), _key(tuple(kwargs.items())))
    if question not in _answers:
        if len(_answers) >= _REMEMBERED:
            _answers.clear()
        _answers[question] = tree_map_only(torch.Tensor, Layout.of, on_meta(operator, args, kwargs))
    return _answers[question]


def on_meta(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lambda t: Layout.of(t).on("meta"), (args, kwargs))
    if any(formal.name == "device" and formal.kwarg_only for formal in operator._schema.arguments):
        kwargs["device"] = _META
    for unknown_to_meta in ("generator", "pin_memory"):
        if unknown_to_meta in kwargs:
            kwargs[unknown_to_meta] = None
    return operator(*args, **kwargs)


def _key(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return Layout.of(value)
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    if isinstance(value, torch.Generator):
        return None
    return type(value), value  # 1, 1.0 and True promote differently
