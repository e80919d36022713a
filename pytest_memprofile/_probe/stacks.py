"""Finds a model's runs of like layers, with no configuration."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from pytest_memprofile._data.trends import MIN_LAYERS

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


@dataclass(frozen=True)
class Layout:
    path: str
    layers: dict[str, nn.Module]  # by path
    # Set where one module is called again and again: its passes end when this module returns.
    caller: nn.Module | None = None
    compiled: bool = False


def find_stacks(root: nn.Module, prefix: str = "") -> list[Layout]:
    return list(_search(root, prefix, root, in_layer=False, compiled=False, seen=set()))


def compiles_its_inside(module: nn.Module) -> bool:
    by_vllm = vars(module).get("do_not_compile") is False
    return by_vllm or "_orig_mod" in module._modules or module._compiled_call_impl is not None


def _search(
    module: nn.Module,
    path: str,
    caller: nn.Module,
    *,
    in_layer: bool,
    compiled: bool,
    seen: set[int],
) -> Iterator[Layout]:
    if id(module) in seen:
        return
    seen.add(id(module))
    compiled = compiled or compiles_its_inside(module)
    if not isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        caller = module
    children = {name: child for name, child in module._modules.items() if child is not None}
    # Experts are alternatives, each given a different number of tokens.
    runs = [] if path.rpartition(".")[2] == "experts" else _runs(module, children, in_layer)
    for run in runs:
        layers = {_join(path, name): children[name] for name in run}
        name = _name_of(module, path, run, children, alone=len(runs) == 1)
        shared = len({id(layer) for layer in layers.values()}) < max(len(run), MIN_LAYERS)
        unseen = compiled or any(vars(m).get("do_not_compile") is False for m in layers.values())
        if not (shared and unseen):  # only running it would tell whether it is a stack
            yield Layout(name, layers, caller if shared else None, unseen)

    members = {name for run in runs for name in run}
    for name, child in children.items():
        child_path = path if name == "_orig_mod" else _join(path, name)
        inside = in_layer or name in members
        found = list(
            _search(child, child_path, caller, in_layer=inside, compiled=compiled, seen=seen)
        )
        yield from found
        # A plain attribute can be a shared layer too, called in a loop.
        has_stack = any(layout.caller is None or len(layout.layers) > 1 for layout in found)
        if _is_block(child) and not (has_stack or inside or compiled or compiles_its_inside(child)):
            yield Layout(child_path, {child_path: child}, caller)


def _runs(parent: nn.Module, children: dict[str, nn.Module], in_layer: bool) -> list[list[str]]:
    """The names of the children in each run of like ones."""
    listed = isinstance(parent, _CONTAINERS)
    groups: dict[tuple[type, str], list[str]] = {}
    for name, child in children.items():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            continue
        # Of plain attributes, fc1, fc2 and fc3 are a run; query, key and value are not.
        stem = "" if listed or (_is_block(child) and not in_layer) else _stem(name)
        if listed or _is_block(child) or not in_layer:
            groups.setdefault((type(child), stem), []).append(name)
    runs = [names for names in groups.values() if len(names) >= MIN_LAYERS]
    # Activations and dropouts between the layers are no stack of their own.
    weighty = [run for run in runs if next(children[run[0]].parameters(), None) is not None]
    if runs:
        return weighty or runs[:1]
    if isinstance(parent, nn.ModuleList) and len(groups) == 1:  # short, but perhaps called often
        return [run for run in groups.values() if _is_block(children[run[0]])]
    return []


def _name_of(
    parent: nn.Module, path: str, run: list[str], children: dict[str, nn.Module], *, alone: bool
) -> str:
    if not isinstance(parent, _CONTAINERS):
        return _join(path, f"{run[0]}..{run[-1]}")
    name = path or type(parent).__name__
    return name if alone else f"{name}[{type(children[run[0]]).__name__}]"


def _is_block(module: nn.Module) -> bool:
    return bool(module._modules) and not isinstance(module, (nn.ModuleList, nn.ModuleDict))


def _stem(name: str) -> str:
    return "".join(character for character in name if not character.isdigit())


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
