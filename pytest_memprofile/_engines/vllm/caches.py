"""What vLLM keeps for the life of a process, where one engine is all that it expects."""

import inspect
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

# All refill on demand. The first would tie one engine's rotary tables to the next, the second keeps
# every multimodal model, and the third a row of logits for each multiprocessor.
_CACHES = (
    ("vllm.model_executor.layers.rotary_embedding", "_ROPE_DICT"),
    ("vllm.model_executor.models.interfaces", "_language_model_by_module"),
    ("vllm.v1.sample.ops.topk_topp_triton", "_TRITON_BUFFER_CACHE"),
)
# An lru_cache on a method keeps every module that it was called on. This is the only one in a
# supported release (until 0.28), so any other is a new leak, and is left for `teardown` to find.
_CACHED_METHOD = (
    "vllm.model_executor.models.qwen2_5_vl",
    "Qwen2_5_VisionTransformer",
    "get_rope_by_thw",
)
# Its keys are weak, but after a weight update its values lead back to them.
_RELOAD_TABLE = ("vllm.model_executor.model_loader.reload.layerwise", "LAYERWISE_INFO")
_COMPILED_MODEL = ("vllm.compilation.wrapper", "TorchCompileWithNoGuardsWrapper")
_ASCEND_ROTARY = "vllm_ascend.ops.rotary_embedding"
_ASCEND_V4_ROTARY = ("vllm_ascend.ops.rope_dsv4", "_ROPE_STATE")
_ASCEND_MASKS = ("vllm_ascend.attention.attention_mask", "AttentionMaskBuilder")
_ASCEND_GUARD = ("vllm_ascend.observability.runtime_guard.processor", "RuntimeGuardProcessor")

Leftover = tuple[ModuleType | None, Any]  # a module and a global's name, or a hook's key


def of_process() -> dict[str, object]:
    """All of them by name, so that what they keep is told from a new leak."""
    paths = [
        *_CACHES,
        _RELOAD_TABLE,
        _ASCEND_GUARD,
        _ASCEND_V4_ROTARY,
        *((_ASCEND_ROTARY, name) for name in _ascend_tables()),
        *((module.__name__, name) for module, name in left_by_compiling() if module),
    ]
    found = {".".join(path): _find(*path) for path in paths}
    found[".".join(_CACHED_METHOD)] = _cached_method()
    found["torch._dynamo.convert_frame._bytecode_hooks"] = _compiler_hooks()
    return {name: holder for name, holder in found.items() if holder is not None}


def shared_by_engines() -> dict[str, object]:
    """What one engine makes, and those after it in the same process use as their own."""
    cells = getattr(_find(*_ASCEND_MASKS), "__closure__", None) or ()  # of its singleton decorator
    return {"masks": [cell.cell_contents for cell in cells if type(cell.cell_contents) is dict]}


def clear() -> None:
    for path in _CACHES:
        if cache := _find(*path):
            cache.clear()
    if method := _cached_method():
        method.cache_clear()


def forget_reloads(models: Iterable[Any]) -> None:
    """Only of these models, since another engine may yet be given new weights."""
    if table := _find(*_RELOAD_TABLE):
        for model in models:
            for layer in model.modules():
                table.pop(layer, None)


def _find(module: str, *names: str) -> Any:
    value = sys.modules.get(module)
    for name in names:
        value = getattr(value, name, None)
    return value


def _cached_method() -> Any:
    method = _find(*_CACHED_METHOD)
    return method if hasattr(method, "cache_clear") else None


def clear_after_last_engine() -> None:
    """vllm-ascend keeps these for all of a process's engines, and makes them again for the next."""
    for name in _ascend_tables():
        setattr(sys.modules[_ASCEND_ROTARY], name, None)
    if tables := _find(*_ASCEND_V4_ROTARY):
        tables.__init__()
    if guard := _find(*_ASCEND_GUARD):  # its singleton holds the last model runner
        guard.reset_for_tests()


def _ascend_tables() -> list[str]:
    rotary = vars(sys.modules.get(_ASCEND_ROTARY, ModuleType("absent")))
    tables = [name for name in rotary if name.startswith(("_cos", "_sin"))]
    return [name for name in tables if isinstance(rotary[name], sys.modules["torch"].Tensor)]


def left_by_compiling() -> set[Leftover]:
    """torch.compile leaves each graph among its model's globals, with the weights as example
    inputs. vLLM also registers a method of each compiled model with it."""
    graphs: set[Leftover] = {
        (module, name)
        for module in _modules_of_compiled_code()
        for name in vars(module)
        if name.startswith("__compiled_fn")
    }
    return graphs | {(None, key) for key in _compiler_hooks()}


def drop(leftovers: set[Leftover]) -> None:
    for module, key in leftovers:
        (vars(module) if module else _compiler_hooks()).pop(key, None)


def _compiler_hooks() -> dict[Any, Any]:
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "_bytecode_hooks", {})


def _modules_of_compiled_code() -> set[ModuleType]:
    """Those of each compiled `forward`, which is its decorator's if it has one. Other graphs are
    of helper functions, hold no weights, and serve the next engine too."""
    base, functions = _find(*_COMPILED_MODEL), []
    classes = base.__subclasses__() if base else []
    while classes:
        model_class = classes.pop()
        classes += model_class.__subclasses__()
        functions += [model_class.forward, inspect.unwrap(model_class.forward)]
    names = {getattr(function, "__globals__", {}).get("__name__") for function in functions}
    return {sys.modules[name] for name in names if name in sys.modules}
