"""Finds each layer inside a compiled graph, by the custom operator that it calls.

vLLM keeps attention opaque to the compiler, so that operator's Python runs in every layer. Its
kernel is wrapped in the dispatcher, which the compiler does not look into.
"""

import functools
import warnings
from typing import Any

import torch

from pytest_memprofile._probe.layers import running

_LAYER_NAME = "layer_name"
_KEYS = ("PrivateUse1", "CUDA", "CPU")

_wrapped: set[tuple[str, str]] = set()


def mark_layers() -> None:
    """Call once the model's modules have registered their operators."""
    for key in _KEYS:
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
            if name.startswith("vllm::") and "." not in name and (name, key) not in _wrapped:
                _wrapped.add((name, key))
                _wrap(name.removeprefix("vllm::"), key)


@functools.cache
def _library() -> torch.library.Library:
    return torch.library.Library("vllm", "IMPL")


def _wrap(name: str, key: str) -> None:
    from vllm import forward_context

    operator = getattr(torch.ops.vllm, name).default
    formals = [formal.name for formal in operator._schema.arguments]
    if _LAYER_NAME not in formals:
        return
    place, kernel = formals.index(_LAYER_NAME), torch.library.get_kernel(operator, key)

    def marked(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (log := running.log) and forward_context.is_forward_context_available():
            given = args[place] if place < len(args) else kwargs.get(_LAYER_NAME)
            layers = forward_context.get_forward_context().no_compile_layers
            log.reach(layers.get(getattr(given, "value", given)), name)
        return kernel.call_boxed(keys, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _library().impl(name, marked, key, with_keyset=True, allow_override=True)
