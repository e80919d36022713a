"""Counts the host buffers that an instance and the program's globals hold, by holder."""

import array
import functools
import io
import re
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from pytest_memprofile._collector import collector_paused
from pytest_memprofile._data.host import GLOBAL
from pytest_memprofile._data.sizes import KiB
from pytest_memprofile._meters.native.host_sites import Origin, origin_of
from pytest_memprofile._probe.holders import Roots, Walk, attributes_of, program_globals
from pytest_memprofile._probe.tensors import address_of

_SMALLEST_TEXT = 4 * KiB  # names and docstrings are below this
_TEXT = (bytes, bytearray, str, array.array, io.BytesIO)
_COMPILERS = ("torch._dynamo", "torch._inductor", "torch._functorch", "vllm.compilation")

OnDevice = Callable[[int], bool]  # of a CPU tensor's address
Holdings = Counter[tuple[str, Origin | None]]  # bytes, by holder and by what allocated them


class _Buffer(NamedTuple):
    value: object
    address: int
    size: int


def holdings(
    roots: Roots, the_tests: Callable[[], Roots], packages: Container[str], on_device: OnDevice
) -> Holdings:
    """What a global leads to is named after that, since it may be there before the instance."""
    counted: set[int] = set()
    with collector_paused():
        start = program_globals(packages)
        shared = Walk(start, everywhere=False, avoid=_parts(roots, packages), most=None)
        sizes = _by_holder(shared, list(_buffers(shared, counted, on_device)), GLOBAL)
        seen = shared.visited()
        if len(roots) == 1:  # a default name depends on which other instances there are
            roots = dict.fromkeys(["instance"], *roots.values())
        own = Walk(roots, everywhere=False, seen=seen, most=None)
        if found := list(_buffers(own, counted, on_device)):
            theirs = set(map(id, Walk(the_tests(), everywhere=False, seen=seen)))
            sizes += _by_holder(own, [each for each in found if id(each.value) not in theirs])
    return sizes


def _parts(roots: Roots, packages: Container[str]) -> list[object]:
    """They are the instance's, even if one of the engine's singletons leads to them."""
    members = (each for root in roots.values() for each in (attributes_of(root) or {}).values())
    own = (each for each in members if str(type(each).__module__).partition(".")[0] in packages)
    return [*roots.values(), *own]


def _by_holder(walk: Walk, buffers: Iterable[_Buffer], prefix: str = "") -> Holdings:
    sizes = Holdings()
    names: dict[int, str] = {}  # a path takes a search of each container along it
    for value, address, size in buffers:
        holder = id(walk.holder_of(value))
        name = names.get(holder) or _alike(walk.path_to(value))
        if name.endswith("]"):  # and so is every other entry's
            names[holder] = name
        sizes[prefix + name, origin_of(address)] += size
    return sizes


def _alike(path: str) -> str:
    """One name for the same attribute of every layer."""
    return re.sub(r"(^|(?<=\.))\d+\b", "*", path)


def _buffers(walk: Walk, counted: set[int], on_device: OnDevice) -> Iterator[_Buffer]:
    measure_of: Callable[[Any], Any] = functools.cache(_measure_of)
    for value in walk:
        if (measure := measure_of(type(value))) is None:
            continue
        address, size = measure(value)
        if address and size and address not in counted:
            counted.add(address)
            if measure is _of_tensor and on_device(address):
                continue
            if measure is not _of_text or not _is_a_compilers(walk.chain_to(value)):
                yield _Buffer(value, address, size)


def _is_a_compilers(chain: Iterable[object]) -> bool:
    """Its sources and binaries differ with whether it compiled them or loaded them."""
    return any(str(type(link).__module__).startswith(_COMPILERS) for link in chain)


def _measure_of(kind: type) -> Callable[[Any], tuple[int, int]] | None:
    if issubclass(kind, torch.Tensor):
        return _of_tensor
    if issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return _of_array
    return _of_text if kind in _TEXT else None


def _of_tensor(tensor: torch.Tensor) -> tuple[int, int]:
    if not tensor.is_cpu or torch.nn.parameter.is_lazy(tensor):
        return 0, 0
    address = address_of(tensor)
    return address, tensor.untyped_storage().nbytes() if address else 0


def _of_array(values: Any) -> tuple[int, int]:
    while isinstance(values.base, type(values)):
        values = values.base
    if isinstance(values.base, _TEXT):
        return _of_text(values.base)
    # Any other base is a tensor, which is counted as one, or a mapped file.
    return (values.ctypes.data, values.nbytes) if values.base is None else (0, 0)


def _of_text(text: object) -> tuple[int, int]:
    size = sys.getsizeof(text)
    return id(text), size if size >= _SMALLEST_TEXT else 0
