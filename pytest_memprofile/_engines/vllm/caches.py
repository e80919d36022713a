"""What vLLM keeps for the life of a process, where one engine is all that it expects."""

import functools
import sys
from types import ModuleType
from typing import Any

# Both refill on demand. The first would tie one engine's rotary tables to the next, and the second
# keeps every multimodal model.
_CACHES = (
    ("vllm.model_executor.layers.rotary_embedding", "_ROPE_DICT"),
    ("vllm.model_executor.models.interfaces", "_language_model_by_module"),
)
_CachedFunction = type(functools.cache(print))

Leftover = tuple[ModuleType | None, Any]  # a module and a global's name, or a hook's key


def clear() -> None:
    for name, cache in _CACHES:
        getattr(sys.modules.get(name), cache, {}).clear()
    # An lru_cache on a method keeps every module that it was called on.
    for module in _model_modules():
        for kind in [value for value in vars(module).values() if isinstance(value, type)]:
            for method in vars(kind).values():
                if isinstance(method, _CachedFunction):
                    method.cache_clear()


def clear_after_last_engine() -> None:
    """vllm-ascend keeps these for all of a process's engines, and makes them again for the next."""
    rotary = vars(sys.modules.get("vllm_ascend.ops.rotary_embedding", ModuleType("absent")))
    tables = [name for name in rotary if name.startswith(("_cos", "_sin"))]
    rotary.update({name: None for name in tables if _is_tensor(rotary[name])})
    guard = sys.modules.get("vllm_ascend.observability.runtime_guard.processor")
    if guard:  # its singleton holds the last model runner
        guard.RuntimeGuardProcessor.reset_for_tests()


def _is_tensor(value: object) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor)


def left_by_compiling() -> set[Leftover]:
    """torch.compile leaves each graph among its model's globals, with the weights as example
    inputs. vLLM also registers a method of each compiled model with it."""
    graphs: set[Leftover] = {
        (module, name)
        for module in _model_modules()
        for name in vars(module)
        if name.startswith("__compiled_fn")
    }
    return graphs | {(None, key) for key in _compiler_hooks()}


def drop(leftovers: set[Leftover]) -> None:
    for module, key in leftovers:
        (vars(module) if module else _compiler_hooks()).pop(key, None)


def _compiler_hooks() -> dict[Any, Any]:
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "_bytecode_hooks", {})


def _model_modules() -> list[ModuleType]:
    packages = ("vllm.model_executor.models.", "vllm_ascend.models.")
    return [module for name, module in list(sys.modules.items()) if name.startswith(packages)]
