"""Finds the containers that gain an entry with each request, and sizes an engine's own caches."""

import sys
from array import array
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pytest_memprofile._collector import collector_paused
from pytest_memprofile._data.profile import Retained
from pytest_memprofile._probe.bounds import Bound, bounds_in
from pytest_memprofile._probe.holders import (
    Roots,
    Walk,
    attributes_of,
    kind_of_container,
    loaded_modules,
)
from pytest_memprofile._probe.tensors import address_of, describe

_LONGEST = 256  # a vocabulary or a pool is counted, and its entries are not visited
_ENTRIES_PER_REQUEST = 4  # a new container with more is a table that was built on first use
_NOT_THE_ENGINES = ("builtins", "torch", "abc", "typing", "collections")


@dataclass(frozen=True, eq=False)
class KnownCache:
    """Something that the engine is meant to fill with requests."""

    container: object
    limit_bytes: int | None = None  # None for what the engine only recycles, which is not sized
    on_device: bool = False
    native_size: Callable[[], int] | None = None  # of one whose entries Python cannot see

    def size(self) -> int:
        """Our own count: the cache's may be the very thing that is wrong."""
        if self.limit_bytes is None:
            return 0
        if self.native_size:
            return self.native_size()
        tensors, others = _sizes(Walk({"": self.container}, everywhere=False))
        return sum(tensors.values()) + (0 if self.on_device else others)

    def keeps_to_its_limit(self) -> bool:
        # A cache counts its data, and not the objects around it.
        return self.limit_bytes is None or self.size() <= self.limit_bytes * 9 // 8


def allowed_bytes(caches: Iterable[KnownCache], *, on_device: bool) -> int:
    return sum(min(c.size(), c.limit_bytes or 0) for c in caches if c.on_device == on_device)


@dataclass(frozen=True)
class Grown:
    kept: Retained  # by one request
    on_device: bool
    bounds: tuple[Bound, ...]


class ContainerSizes:
    """The length of every container near an engine, at one moment. It keeps nothing alive."""

    def __init__(self, roots: Roots, caches: Sequence[KnownCache], served: int) -> None:
        self.served = served
        self._seen, self._lengths = array("Q"), {}
        with collector_paused():
            for value in _walk(roots, [c.container for c in caches if c.limit_bytes is None]):
                self._seen.append(id(value))
                if (kind := kind_of_container(value)) and (length := kind.__len__(value)):
                    self._lengths[id(value)] = length

    def grown(
        self, roots: Roots, caches: Sequence[KnownCache], served: int, on_device: Container[int]
    ) -> list[Grown]:
        """What has gained an entry for nearly every request since, largest first."""
        requests, old = served - self.served, set(self._seen)
        healthy = [cache for cache in caches if cache.keeps_to_its_limit()]
        found: list[Grown] = []
        with collector_paused():
            for cache in healthy:  # what it shares with others is bounded too
                if cache.limit_bytes is not None:
                    old.update(map(id, Walk({"": cache.container}, everywhere=False)))
            walk = _walk(roots, [cache.container for cache in healthy])
            counted = set(old)
            for value in walk:
                if not (kind := kind_of_container(value)):
                    continue
                gained = kind.__len__(value) - self._lengths.get(id(value), 0)
                is_table = id(value) not in old and gained > _ENTRIES_PER_REQUEST * served
                if gained < max(requests * 3 // 4, 2) or is_table:
                    continue
                chain = walk.chain_to(value)
                if len(chain) > 1 and attributes_of(chain[-2]) is value:
                    continue  # Python makes an object's dict only once it is asked for
                entries = list(dict.values(value) if kind is dict else kind.__iter__(value))  # type: ignore[arg-type]
                if len(set(map(id, entries[-gained:]))) == 1:
                    continue  # a step's table, which has the same object for every layer
                new = list(Walk({"": entries[-gained:]}, everywhere=False, seen=counted))
                counted.update(map(id, new[1:]))
                each = max(requests, min(gained, served))
                holder, bounds = f"{walk.path_to(value)}[...]", tuple(bounds_in(chain))
                for is_device, size in _by_side(new, on_device):
                    what = _describe(entries[-1])
                    kept = Retained(max(gained // each, 1), size // each, what, holder=holder)
                    found.append(Grown(kept, is_device, bounds))
        return sorted(found, key=lambda grown: -grown.kept.total_bytes)


def _walk(roots: Roots, avoid: Collection[object]) -> Walk:
    """From the roots, and from the globals of the packages that define them."""
    kinds = {kind for root in roots.values() for kind in type(root).__mro__}
    packages = {str(kind.__module__).partition(".")[0] for kind in kinds} - {*_NOT_THE_ENGINES}
    tables = {
        f"{module_name}.{name}": value
        for module_name, module in loaded_modules().items()
        if module_name.partition(".")[0] in packages
        for name, value in list((attributes_of(module) or {}).items())
        if kind_of_container(value) and not name.startswith("__")
    }
    return Walk({**roots, **tables}, everywhere=False, avoid=avoid, longest=_LONGEST)


def _sizes(objects: Iterable[Any]) -> tuple[dict[int, int], int]:
    """Tensors' storage by address, and the bytes of all the objects themselves."""
    tensors, others = {}, 0
    for value in objects:
        if issubclass(type(value), torch.Tensor):
            if address := address_of(value):
                tensors[address] = value.untyped_storage().nbytes()
        elif type(value).__name__ == "ndarray":
            others += value.nbytes
        else:
            others += sys.getsizeof(value, 0)
    return tensors, others


def _by_side(objects: Iterable[object], on_device: Container[int]) -> Iterator[tuple[bool, int]]:
    tensors, others = _sizes(objects)
    if device := sum(size for address, size in tensors.items() if address in on_device):
        yield True, device
    yield False, sum(tensors.values()) - device + others


def _describe(entry: Any) -> str:
    return describe(entry) if issubclass(type(entry), torch.Tensor) else type(entry).__name__


def addresses_in(holders: Roots) -> set[int]:
    return set(_sizes(Walk(holders, everywhere=False))[0])


def addresses_only_in(holders: Roots, among: Collection[int]) -> set[int]:
    """The tensors that these holders lead to, and that no module does by another way."""
    with collector_paused():
        held = addresses_in(holders).intersection(among)
        if held:
            others = Walk(loaded_modules(), everywhere=True, avoid=list(holders.values()))
            held -= {address_of(v) for v in others if issubclass(type(v), torch.Tensor)}  # type: ignore[arg-type]
    return held
