"""Turns live blocks into an account of what they are and what holds them."""

import gc
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, cast

import torch

from pytest_memprofile._data.profile import Kept
from pytest_memprofile._data.sizes import KiB
from pytest_memprofile._meters.protocol import Block
from pytest_memprofile._probe.holders import Roots, Walk, collector_paused, loaded_modules
from pytest_memprofile._probe.tensors import address_of, describe, saved_by_autograd

AUTOGRAD = "the autograd graph"
GARBAGE = "a reference cycle that waits for the garbage collector"

_MOST_GROUPS = 12
_WORTH_A_FULL_SEARCH = 16 * KiB  # walking the whole heap takes seconds

_Found = dict[int, tuple[str, str]]  # by address: the tensor, and its holder


def group_blocks(
    blocks: Iterable[Block],
    found: _Found | None = None,
    module_of: Callable[[Block], str | None] = lambda block: None,
) -> tuple[Kept, ...]:
    """Like blocks together, largest first."""
    groups: dict[tuple[object, ...], list[Block]] = {}
    details: dict[tuple[object, ...], tuple[str | None, ...]] = {}
    for block in blocks:
        tensor, holder = (found or {}).get(block.address, (None, None))
        module = module_of(block)
        key = (
            tensor or block.size,
            module,
            holder and re.sub(r"\d+", "", holder),
            module or block.line,
        )
        groups.setdefault(key, []).append(block)
        details.setdefault(key, (tensor, module, block.line, holder))
    kept = [
        Kept(len(group), sum(block.size for block in group), *details[key])
        for key, group in groups.items()
    ]
    kept.sort(key=lambda group: (-group.total_bytes, group.line or "", group.tensor or ""))
    return tuple(kept[:_MOST_GROUPS])


def explain_blocks(
    blocks: Collection[Block],
    roots: Roots,
    module_of: Callable[[Block], str | None] = lambda block: None,
) -> tuple[Kept, ...]:
    """Group the blocks, after finding each one's tensor: near the roots if possible."""
    wanted = {block.address: block.size for block in blocks}
    enough = max(sum(wanted.values()) // 2, _WORTH_A_FULL_SEARCH)
    found: _Found = {}
    with collector_paused():
        _search(Walk(roots, everywhere=False), wanted, found)
        if sum(wanted.values()) >= enough:
            _search(Walk({**roots, **loaded_modules()}, everywhere=True), wanted, found)
        if sum(wanted.values()) >= enough:
            for tensor in _tensors(gc.get_objects()):
                _claim(tensor, lambda: GARBAGE, wanted, found)
    return group_blocks(sorted(blocks, key=lambda block: block.serial), found, module_of)


def _search(walk: Walk, wanted: dict[int, int], found: _Found) -> None:
    visited: set[Any] = set()
    for tensor in _tensors(walk):
        if not wanted:
            return
        for saved in saved_by_autograd(tensor, visited):
            _claim(saved, lambda t=tensor: f"{AUTOGRAD} of {walk.path_to(t)}", wanted, found)  # type: ignore[misc]
        _claim(tensor, lambda t=tensor: walk.path_to(t), wanted, found)  # type: ignore[misc]


def _claim(
    tensor: torch.Tensor, holder: Callable[[], str], wanted: dict[int, int], found: _Found
) -> None:
    address = address_of(tensor)
    if (size := wanted.pop(address, None)) is not None:
        whole = tensor.numel() * tensor.itemsize >= size
        found[address] = f"{'' if whole else 'base of a '}{describe(tensor)}", holder()


def _tensors(objects: Iterable[object]) -> Iterable[torch.Tensor]:
    # By type, since isinstance reads __class__ and that wakes lazy proxies.
    return (cast(torch.Tensor, o) for o in objects if issubclass(type(o), torch.Tensor))
