"""What vLLM keeps for the life of a process, where one engine is all that it expects."""

import functools
import sys
from types import ModuleType

# Both refill on demand. The first would tie one engine's rotary tables to the next, and the second
# keeps every multimodal model.
_CACHES = (
    ("vllm.model_executor.layers.rotary_embedding", "_ROPE_DICT"),
    ("vllm.model_executor.models.interfaces", "_language_model_by_module"),
)
_CachedFunction = type(functools.cache(print))

Global = tuple[ModuleType, str]


def clear() -> None:
    for name, cache in _CACHES:
        getattr(sys.modules.get(name), cache, {}).clear()
    # An lru_cache on a method keeps every module that it was called on.
    for module in _model_modules():
        for kind in [value for value in vars(module).values() if isinstance(value, type)]:
            for method in vars(kind).values():
                if isinstance(method, _CachedFunction):
                    method.cache_clear()


def compiled_graphs() -> set[Global]:
    """torch.compile leaves each among its model's globals, with the weights as example inputs."""
    return {
        (module, name)
        for module in _model_modules()
        for name in vars(module)
        if name.startswith("__compiled_fn")
    }


def drop(graphs: set[Global]) -> None:
    for module, name in graphs:
        vars(module).pop(name, None)


def _model_modules() -> list[ModuleType]:
    packages = ("vllm.model_executor.models.", "vllm_ascend.models.")
    return [module for name, module in list(sys.modules.items()) if name.startswith(packages)]
