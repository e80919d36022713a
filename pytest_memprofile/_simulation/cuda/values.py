"""Values for code that branches on a scale or a count, or that sizes a tensor by a mask."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_SMALL = 1024  # elements: a scale for each expert's two matrices, and no row of weights
# The CPU lacks some dtypes' kernels, and an input may never have been written.
_NOT_COMPUTABLE = RuntimeError, IndexError
# A check of a large tensor passes: it asks whether any value is bad, or whether all are good.
_CHECKS = {torch.ops.aten.any.default: False, torch.ops.aten.all.default: True}


@functools.cache  # which keeps the library, and with it the kernel
def select_every_element() -> torch.library.Library:
    """A mask selects the most that it can. Without its kernel, it would select any number."""

    def nonzero(mask: Tensor) -> Tensor:
        return mask.new_zeros((mask.numel(), mask.dim()), dtype=torch.long)

    library = torch.library.Library("aten", "IMPL")
    library.impl("nonzero", nonzero, "CUDA", allow_override=True)
    return library


class SmallTensorsComputed(TorchDispatchMode):
    """torch still runs each operator, so what it allocates is unchanged."""

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_sized_by_values(operator) and _on_device(args) and _are_small(args):
            with contextlib.suppress(*_NOT_COMPUTABLE):
                computed = operator(*tree_map(_on_host, args), **kwargs)
                return tree_map(lambda values: values.cuda(), computed)
        result = operator(*args, **kwargs)
        is_wanted = _moves_values(operator) and _are_small(result) and _on_device(result)
        if is_wanted and _are_small((args, kwargs)):
            with contextlib.suppress(*_NOT_COMPUTABLE):
                args, kwargs = tree_map(_on_host, (args, kwargs))
                computed = operator(*args, **kwargs)
                for target, values in zip(_tensors(result), _tensors(computed), strict=True):
                    target.copy_(values)
        elif is_wanted and operator in _CHECKS:
            result.copy_(torch.tensor(_CHECKS[operator]))
        return result


@functools.cache
def _moves_values(operator: Any) -> bool:
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return operator.namespace == "aten" and not is_view and "empty" not in operator.name()


@functools.cache
def _is_sized_by_values(operator: Any) -> bool:
    return torch.Tag.dynamic_output_shape in operator.tags and not operator._schema.is_mutable


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _are_small(tree: object) -> bool:
    return all(tensor.numel() <= _SMALL for tensor in _tensors(tree))


def _on_device(tree: object) -> bool:
    return any(tensor.is_cuda for tensor in _tensors(tree))


def _on_host(argument: object) -> object:
    if isinstance(argument, Tensor):
        return argument.cpu()
    if isinstance(argument, torch.device):
        return torch.device("cpu")
    if isinstance(argument, torch._C.Generator):
        return torch.Generator().manual_seed(argument.initial_seed())
    return argument
