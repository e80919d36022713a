"""Keeps off the virtual device what vLLM keeps in host memory on a real one."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from pytest_memprofile._meters.native import library as native
from pytest_memprofile._patching import wrapping
from pytest_memprofile._simulation.generic.dry_run import shapes_only

_FACTORIES = (torch.arange, torch.empty, torch.full, torch.ones, torch.tensor, torch.zeros)


class HostBuffers(TorchFunctionMode):
    """For a model runner's set-up, where both kinds of buffer are made on `cpu`.

    The runner passes its `torch.device` for the device's, and "cpu" or nothing for the host's.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and not isinstance(kwargs.get("device"), torch.device):
            with native.scope(on_host=True):
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _on_host(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with native.scope(on_host=True), shapes_only():
        return function(*args, **kwargs)


multimodal_processing_on_host = wrapping(
    "vllm.multimodal.processing.processor", "BaseMultiModalProcessor.apply"
)(_on_host)


@wrapping("vllm.multimodal.inputs", "BaseMultiModalField.reduce_data")
def multimodal_batches_to_device(
    reduce_data: Callable[..., Any], field: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`to("cpu")` copies nothing, so the pixels would never reach the device."""
    batch = _on_host(reduce_data, field, *args, **kwargs)
    if kwargs.get("device") is None or field.keep_on_cpu:
        return batch
    return tree_map_only(torch.Tensor, torch.clone, batch)
