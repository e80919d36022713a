"""Compiles like pieces of a model once, as vLLM itself does with Inductor.

A model is split at each attention layer, so all its pieces but the first and last are usually
alike. What vllm-ascend compiles from a piece runs eagerly and keeps nothing, so they can share it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pytest_memprofile._patching import Function, wrapping

_MODULE = "vllm_ascend.compilation.compiler_interface"


def install() -> None:
    for patch in (_compile, _load):
        patch.apply_on_import()


@wrapping(_MODULE, "AscendCompiler.compile")
def _compile(
    compile_piece: Function, compiler: Any, graph: Any, inputs: Any, config: Any, *rest: Any
) -> Any:
    def compiled() -> Any:
        return compile_piece(compiler, graph, inputs, config, *rest)

    return _once(compiler, ("compile", str(rest[0])), graph, inputs, compiled)


@wrapping(_MODULE, "AscendCompiler.load")
def _load(load: Function, compiler: Any, handle: Any, graph: Any, inputs: Any, *rest: Any) -> Any:
    """A piece with Triton kernels is not cached, so this compiles it again."""

    def loaded() -> Any:
        return load(compiler, handle, graph, inputs, *rest)

    return _once(compiler, ("load", str(handle)), graph, inputs, loaded)


def _once(compiler: Any, use: object, graph: Any, inputs: Any, make: Callable[[], Any]) -> Any:
    key = structure_of(graph, inputs)
    if key is None:
        return make()
    made = vars(compiler).setdefault("_memprofile_pieces", {})
    if (use, key) not in made:
        made[use, key] = make()
    return made[use, key]


def structure_of(module: Any, inputs: Sequence[object]) -> str | None:
    """The same for graphs that differ only in names. None for one with constants or subgraphs."""
    from torch.fx.node import map_arg

    numbers = {node: number for number, node in enumerate(module.graph.nodes)}
    parts: list[object] = [*map(_describe, inputs)]
    for node in numbers:
        if node.op in ("get_attr", "call_module"):
            return None
        if node.op != "placeholder":
            arguments = map_arg((node.args, dict(node.kwargs)), lambda n: ["node", numbers[n]])
            parts.append((node.target, arguments, *map(node.meta.get, ("stack_trace", "custom"))))
    return repr(parts)


def _describe(value: Any) -> object:
    import torch

    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    # Anything else is given at each call, as a layer's name is.
    return value if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) else type(value)
