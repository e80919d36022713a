"""Puts our code around an object's method, and takes it off again."""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
Undo = Callable[[], None]


def around_forward(module: nn.Module, around: Around) -> Undo:
    """Call `around(forward, args, kwargs)` in place of the module's forward.

    Not a hook: vLLM's compile-decorated classes never fire hooks, and a hook turns off
    nn.TransformerEncoderLayer's fast path.
    """
    name = "forward" if module._compiled_call_impl is None else "_compiled_call_impl"
    original = getattr(module, name)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        if self is not module:  # a deep copy, made while the original was being measured
            return type(self).forward(self, *args, **kwargs)
        return around(original, args, kwargs)

    if isinstance(original, types.MethodType):  # transformers reads its signature
        forward.__wrapped__ = original.__func__  # type: ignore[attr-defined]
    return _replace(module, name, types.MethodType(forward, module))


def around_method(target: object, name: str, around: Around) -> Undo:
    """Intercept a method of one object, leaving its class alone."""
    original = getattr(target, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, args, kwargs)

    return _replace(target, name, method)


def _replace(target: object, name: str, ours: object) -> Undo:
    attributes = vars(target)
    had_own, previous = name in attributes, attributes.get(name)
    attributes[name] = ours

    def undo() -> None:
        if attributes.get(name) is not ours:  # someone has wrapped ours since, and still calls it
            return
        if had_own:
            attributes[name] = previous
        else:
            del attributes[name]

    return undo
