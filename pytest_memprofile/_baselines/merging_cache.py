"""Merges the KV cache, which takes what the profile run leaves of the budget."""

from fractions import Fraction
from typing import NamedTuple

from pytest_memprofile._baselines.three_way import NOISE, Unknowable, pick

_BLOCK_TOKENS = 128  # the largest usual block. A cache is a whole number of blocks
_ROUNDING = 0.01  # of the budget, where the tokens are not known
_SAME_RATE = 0.001


class Cache(NamedTuple):
    size: int | None
    tokens: int | None
    peak: int  # what the engine sized it beside


def merge_cache(base: Cache, ours: Cache, theirs: Cache, *, peak: int, budget: int) -> Cache:
    """`peak` is the merged one."""
    versions = base, ours, theirs
    changed = theirs if ours == base else ours
    if theirs in (base, changed) and changed.peak == peak:  # it was measured, so it is exact
        return changed
    sizes = [cache.size for cache in versions if cache.size]
    if len(sizes) < len(versions):
        if sizes and not base.size:
            raise Unknowable("the KV cache is new, and both sides changed what it is sized from")
        return _as_stated(*versions, peak)
    rooms = [size + cache.peak for size, cache in zip(sizes, versions, strict=True)]
    slack = NOISE + (_BLOCK_TOKENS * sizes[0] // base.tokens if base.tokens else budget * _ROUNDING)
    gave_way = any(sizes[i] != sizes[0] and abs(rooms[i] - rooms[0]) <= slack for i in (1, 2))
    if not gave_way and abs(budget - rooms[0]) > slack:  # its size is set, whatever the peak
        return _as_stated(*versions, peak)
    moved = [room for room in rooms[1:] if abs(room - rooms[0]) > slack]
    if moved and max(moved) - min(moved) > slack:
        raise Unknowable("both sides changed how the KV cache is sized")
    # Summing the two falls would sum their rounding too, and could miss by more than a block.
    size = min(moved or rooms) - peak
    if size <= 0:
        raise Unknowable("together, the two sides leave no room for the KV cache")
    return Cache(size, _tokens(versions, size), peak)


def _as_stated(base: Cache, ours: Cache, theirs: Cache, peak: int) -> Cache:
    return Cache(*pick(base[:2], ours[:2], theirs[:2], "the KV cache"), peak)


def _tokens(versions: tuple[Cache, Cache, Cache], size: int) -> int | None:
    base, *sides = (Fraction(c.tokens, c.size) if c.tokens and c.size else None for c in versions)
    rates = [rate for rate in sides if rate]
    if not rates or (base and len(rates) < len(sides)):
        return None
    changed = [rate for rate in rates if not base or abs(rate / base - 1) > _SAME_RATE]
    if changed and max(changed) / min(changed) - 1 > _SAME_RATE:
        raise Unknowable("both sides changed the KV cache's bytes per token differently")
    return int(size * min(changed or rates))
