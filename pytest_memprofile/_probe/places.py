"""Adds up an instance's blocks by the place that allocated them."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

from pytest_memprofile._data.places import OTHER, Place, Sizes
from pytest_memprofile._data.sections import added
from pytest_memprofile._data.sizes import KiB
from pytest_memprofile._meters.protocol import Account, Block
from pytest_memprofile._meters.sites import Site
from pytest_memprofile._probe.holders import Roots
from pytest_memprofile._probe.place_names import place_of
from pytest_memprofile._probe.retention import find_near

_WORTH_A_NAME = 256 * KiB  # naming a place parses its file
_MOST_PLACES = 96


class PlaceLog:
    def __init__(self, account: Account) -> None:
        self._account = account
        self.known: dict[str, Place] = {}
        self._last_of_start_up = 0
        self._is_held: dict[Block, bool] = {}  # of the live blocks that have been looked for

    def total(self, blocks: Iterable[Block]) -> Sizes:
        by_site: Counter[Site] = Counter()
        for block in blocks:
            if block.site:
                by_site[block.site] += block.size
        sizes: Counter[str] = Counter()
        for site, size in by_site.items():
            if size >= _WORTH_A_NAME:
                sizes[self._name(site)] += size
        return _largest(sizes)

    def whole(self, blocks: Iterable[Block], total: int) -> Sizes:
        """With what has no name, so that they add up."""
        named = self.total(blocks)
        return added(named, {OTHER: total - sum(named.values())})

    def largest_blocks(self, by_site: dict[Site, int]) -> Sizes:
        ascending = sorted(by_site.items(), key=lambda item: item[1])
        return _largest({self._name(site): n for site, n in ascending if n >= _WORTH_A_NAME})

    def after_start_up_phase(self) -> Sizes:
        self._last_of_start_up = self._account.serial()
        return self.total(self._live())

    def after_requests(self, roots: Roots) -> tuple[Sizes, int]:
        """What the instance holds, and the bytes that it only made: results, and garbage."""
        live = self._live()
        later = {block for block in live if block.serial > self._last_of_start_up}
        self._look_for(live, later, roots)
        loose = {block for block in later if not self._is_held.get(block)}
        held = self.total(block for block in live if block not in loose)
        return held, sum(block.size for block in loose)

    def describe(self, roots: Roots) -> None:
        """Find a tensor and a holder for each place that has live blocks."""
        self._look_for(self._live(), (), roots)

    def _look_for(self, live: list[Block], later: Collection[Block], roots: Roots) -> None:
        self._is_held = {block: self._is_held[block] for block in live if block in self._is_held}
        totals: Counter[Site] = Counter()
        samples: dict[Site, Block] = {}
        for block in sorted(live, key=lambda block: (-block.size, block.serial)):
            if block.site:
                totals[block.site] += block.size
                samples.setdefault(block.site, block)
        wanted = [block for site, block in samples.items() if totals[site] >= _WORTH_A_NAME]
        if sum(block.size for block in later) >= _WORTH_A_NAME:
            wanted += later
        wanted = [block for block in wanted if block not in self._is_held]
        found = find_near(wanted, roots) if wanted else {}
        for block in wanted:
            self._is_held[block] = block.address in found
            if block.address in found and block.site and totals[block.site] >= _WORTH_A_NAME:
                place = self.known[self._name(block.site)]
                if place.tensor is None:
                    tensor, holder = found[block.address]
                    self.known[place.name] = replace(place, tensor=tensor, holder=holder)

    def _live(self) -> list[Block]:
        own = self._account.device.index
        return [block for block in self._account.blocks() if block.device_index == own]

    def _name(self, site: Site) -> str:
        place = place_of(site)
        self.known.setdefault(place.name, place)
        return place.name


def _largest(sizes: Sizes) -> Sizes:
    return dict(sorted(sizes.items(), key=lambda item: (-item[1], item[0]))[:_MOST_PLACES])
