"""Follows an account's peak through one phase."""

from collections.abc import Callable
from dataclasses import replace

from pytest_memprofile._data.profile import SERVING, Phase, PhaseName, Retained
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._meters.protocol import Account, Block
from pytest_memprofile._probe.holders import Roots
from pytest_memprofile._probe.places import PlaceLog
from pytest_memprofile._probe.retention import explain_blocks, group_blocks

_WORTH_EXPLAINING = 4 * MiB


class OpenPhase:
    def __init__(
        self,
        name: PhaseName,
        account: Account,
        *,
        since_last: bool = False,
        places: PlaceLog | None = None,
    ) -> None:
        """With `since_last`, the peak includes all since the phase before it ended."""
        self.name, self._account, self._places = name, account, places
        if not since_last:
            account.take_peak()
            account.take_peak_blocks()
        self._first_serial = account.serial()
        self._start = self._peak = self._end = account.reader()()
        self._at_peak: list[Block] = []
        self._explained: tuple[Retained, ...] | None = None
        self._ended = False
        self._all_at_peak: list[Block] | None = None
        self._by_place = Phase(name, 0, 0, 0)

    def so_far(self, base_bytes: int) -> Phase:
        self._update()
        largest = group_blocks(self._at_peak) if self._explained is None else self._explained
        start = self._start + (0 if self.name in ("init", "load") else base_bytes)
        return replace(
            self._by_place,
            start_bytes=start,
            peak_bytes=self._peak + base_bytes,
            end_bytes=self._end + base_bytes,
            largest=largest,
        )

    def note_places(self, roots: Roots) -> None:
        """Call it when the phase's work is over, and the instance is still whole."""
        if (places := self._places) is None:
            return
        self._update()
        at_end, loose = None, 0
        if self.name == "requests":
            at_end, loose = places.after_requests(roots)
        elif self.name not in SERVING:
            at_end = places.after_start_up_phase()
        blocks = self._account.take_largest_blocks()
        largest = {} if self.name in ("init", "load", "kv_cache") else places.largest_blocks(blocks)
        self._by_place = replace(
            self._by_place,
            at_peak=places.total(self._all_at_peak) if self._all_at_peak else None,
            at_end=at_end,
            loose_bytes=loose,
            largest_blocks=largest | self._by_place.largest_blocks,
        )

    def end(self) -> None:
        self._update()
        self._ended = True
        if (
            self.name == "load" and self._peak > self._end
        ):  # what matters there is what did not stay
            staying = set(self._account.blocks())
            self._at_peak = [block for block in self._at_peak if block not in staying]

    def explain_what_stayed(self, roots: Callable[[], Roots]) -> None:
        self._update()
        if self._explained is not None or self._end - self._start < _WORTH_EXPLAINING:
            return
        live = set(self._account.blocks())
        stayed = explain_blocks([block for block in self._at_peak if block in live], roots())
        passed = group_blocks(block for block in self._at_peak if block not in live)
        self._explained = tuple(sorted(stayed + passed, key=lambda kept: -kept.total_bytes))

    def take_peak_blocks(self) -> list[Block]:
        """Of the peak since it was last read, which the phase's own may be above."""
        return self._update()

    def _update(self) -> list[Block]:
        if self._ended:
            return []
        peak, blocks = self._account.take_peak(), self._account.take_peak_blocks()
        self._end = self._account.reader()()
        # Of equal peaks the meter keeps the last, and so must we, whenever we happen to ask.
        if peak > self._peak or (peak == self._peak and blocks):
            self._all_at_peak = blocks
        if peak > self._peak:
            self._peak, self._explained = peak, None
            self._at_peak = [b for b in blocks if not 0 < b.serial <= self._first_serial]
        return blocks
