"""Puts our code around an object's method, where the program does not see it.

The wrapper is an attribute of the one object. Whatever copies or compiles a module's attributes
is given the module as it would be without us.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch._C import _is_tracing
from torch.compiler import is_compiling

from pytest_memprofile._patching import wrapping

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
Undo = Callable[[], None]

_ABSENT = object()


@dataclass
class _Wrapping:
    previous: object  # the object's own attribute of that name
    around: Around | None  # None once it has been taken off


# By wrapper. Each keeps its own record alive, so that this table holds on to no model.
_wrappers: "weakref.WeakKeyDictionary[Callable[..., Any], weakref.ref[_Wrapping]]" = (
    weakref.WeakKeyDictionary()
)


def around_forward(module: nn.Module, around: Around) -> Undo:
    """Call `around(forward, args, kwargs)` in place of the module's forward.

    Not a hook: vLLM's compile-decorated classes never fire hooks, and a hook turns off
    nn.TransformerEncoderLayer's fast path.
    """
    compiled = module._compiled_call_impl is not None
    return around_module_method(module, "_compiled_call_impl" if compiled else "forward", around)


def around_module_method(module: nn.Module, name: str, around: Around) -> Undo:
    for patch in (_reduce_ex, _replicate, _create_script_module):
        patch.apply()
    original, attributes = getattr(module, name), vars(module)
    state = _Wrapping(attributes.get(name, _ABSENT), around)
    inherited, declared = state.previous is _ABSENT, getattr(type(module), name, None)

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        target = original
        # The class may have been patched since, or this may be a copy that got past us.
        if self is not module or (inherited and getattr(type(self), name, None) is not declared):
            target = _from_class(self, name)
        if is_compiling() or _is_tracing() or state.around is None or self is not module:
            return target(*args, **kwargs)
        return state.around(target, args, kwargs)

    wrapper = _of_same_kind(method, original)
    wrapper.__name__ = name  # by which a bound method is pickled
    if isinstance(original, types.MethodType):  # transformers reads its signature
        vars(wrapper).update(getattr(original.__func__, "__dict__", {}))
        wrapper.__wrapped__, wrapper.__doc__ = original.__func__, original.__doc__
    _wrappers[wrapper] = weakref.ref(state)
    ours = attributes[name] = types.MethodType(wrapper, module)

    def undo() -> None:
        state.around = None  # for whoever has wrapped or saved ours since, and still calls it
        if attributes.get(name) is ours:
            _put(attributes, name, _unwrapped(ours, only_idle=True))

    return undo


def _from_class(module: nn.Module, name: str) -> Any:
    name = "_call_impl" if name == "_compiled_call_impl" else name
    found = inspect.getattr_static(type(module), name)
    bind = getattr(type(found), "__get__", None)
    return bind(found, module, type(module)) if bind else found


def _of_same_kind(method: Callable[..., Any], original: object) -> Any:
    """Frameworks ask `inspect` how a method is to be called."""

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await method(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from method(*args, **kwargs))

    if inspect.iscoroutinefunction(original):
        return coroutine
    return generator if inspect.isgeneratorfunction(original) else method


def _unwrapped(value: object, *, only_idle: bool = False) -> object:
    while type(value) is types.MethodType and type(value.__func__) is types.FunctionType:
        reference = _wrappers.get(value.__func__)
        state = reference() if reference else None
        if state is None or (only_idle and state.around):
            break
        value = state.previous
    return value


def _put(attributes: dict[str, Any], name: str, value: object) -> None:
    if value is _ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value


def _take_off(attributes: dict[str, Any]) -> dict[str, Any]:
    """Remove our wrappers, and return them."""
    ours = {name: v for name, v in attributes.items() if _unwrapped(v) is not v}
    for name, value in ours.items():
        _put(attributes, name, _unwrapped(value))
    return ours


@wrapping("torch.nn", "Module.__reduce_ex__")
def _reduce_ex(original: Callable[..., Any], module: nn.Module, protocol: int) -> Any:
    """pickle, copy and deepcopy all come here, whatever `__getstate__` the class has."""
    recipe = original(module, protocol)
    if type(recipe) is tuple and len(recipe) > 2 and type(recipe[2]) is dict:
        state = dict(recipe[2])
        if _take_off(state):
            return (*recipe[:2], state, *recipe[3:])
    return recipe


@wrapping("torch.nn", "Module._replicate_for_data_parallel")
def _replicate(original: Callable[..., Any], module: nn.Module) -> Any:
    replica = original(module)
    _take_off(vars(replica))
    return replica


@wrapping("torch.jit._recursive", "create_script_module")
def _create_script_module(
    original: Callable[..., Any], nn_module: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """TorchScript compiles the source of whatever `forward` is."""
    removed = [(vars(part), _take_off(vars(part))) for part in nn_module.modules()]
    try:
        return original(nn_module, *args, **kwargs)
    finally:
        for attributes, ours in removed:
            attributes.update(ours)


def around_method(target: object, name: str, around: Around) -> Undo:
    """Intercept a method of one object, leaving its class alone."""
    original, attributes = getattr(target, name), vars(target)
    previous = attributes.get(name, _ABSENT)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, args, kwargs)

    def undo() -> None:
        if attributes.get(name) is method:  # else someone has wrapped ours, and still calls it
            _put(attributes, name, previous)

    attributes[name] = method
    return undo
