"""Tells whether what holds an object is a cache with a limit."""

import functools
import re
from collections import deque
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from pytest_memprofile._probe.holders import attributes_of

_LRU_CACHE = type(functools.lru_cache(len))
_CONTAINERS = (dict, list, deque, set)
_LIMIT = re.compile(r"max_?(size|entries|items|bytes)|capacity|limit|size_limit")
_LENGTH = re.compile(r"max_?len(gth)?")  # anywhere but in a cache, it is a prompt's
_LIMIT_WORD = re.compile(r"(^|_)(max|maxsize|size|capacity|limit)(_|$)")
_CACHE_CLASS = re.compile(r"cache|lru|pool|ring|buffer", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Bound:
    cache: Any
    name: str
    limit: int
    may_be_bytes: bool = False

    def __str__(self) -> str:
        return f"{self.name}={self.limit}"

    def holds(self, *, entry_bytes: int, grown_bytes: int, room_bytes: int) -> bool:
        """A limit that has been passed, or that memory runs out before, is none."""
        if self.may_be_bytes and grown_bytes <= self.limit <= room_bytes:
            return True
        is_lru = type(self.cache) is _LRU_CACHE
        entries = self.cache.cache_info().currsize if is_lru else len(self.cache)
        return bool(entries <= self.limit and self.limit * entry_bytes <= room_bytes)


def bounds_in(chain: Sequence[Any]) -> Iterator[Bound]:
    """The limits of the containers along a chain of references."""
    for at, link in enumerate(chain):
        kind = type(link)
        if kind is _LRU_CACHE:
            if (limit := link.cache_info().maxsize) is not None:
                yield Bound(link, "maxsize", limit)
        elif kind is deque and link.maxlen is not None:
            yield Bound(link, "maxlen", link.maxlen)
        elif issubclass(kind, _CONTAINERS):
            for owner in (link, *chain[max(at - 2, 0) : at]):
                yield from _stated_by(owner, link)


def _stated_by(owner: object, cache: Sized) -> Iterator[Bound]:
    attributes = attributes_of(owner) or {}
    held = [_plain(name) for name, value in attributes.items() if value is cache]
    if owner is not cache and not held:
        return
    is_alone = sum(issubclass(type(value), _CONTAINERS) for value in attributes.values()) == 1
    is_cache = owner is cache or _CACHE_CLASS.search(type(owner).__name__)
    settings: dict[str, Any] = {**vars(type(owner)), **attributes}
    for name, limit in settings.items():
        if type(limit) not in (int, float) or not 0 < limit < 2**63:
            continue
        name = _plain(name)
        names_it = any(own in name for own in held) and _LIMIT_WORD.search(name)
        # A plain size may be a count of what it holds now, which would always be kept to.
        is_count = limit == len(cache) and name.endswith("size") and "max" not in name
        is_limit = (is_cache or is_alone) and _LIMIT.fullmatch(name)
        if (names_it or is_limit or (is_cache and _LENGTH.fullmatch(name))) and not is_count:
            yield Bound(cache, name, int(limit), may_be_bytes=True)


def _plain(name: object) -> str:
    return str(name).rpartition("__")[2].strip("_").lower()
