"""Follows an account's peak through one phase."""

from collections.abc import Callable

from pytest_memprofile._data.profile import Kept, Phase, PhaseName
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._meters.protocol import Account, Block
from pytest_memprofile._probe.holders import Roots
from pytest_memprofile._probe.retention import explain_blocks, group_blocks

_WORTH_EXPLAINING = 4 * MiB


class OpenPhase:
    def __init__(self, name: PhaseName, account: Account, *, since_last: bool = False) -> None:
        """With `since_last`, the peak includes all since the phase before it ended."""
        self.name, self._account = name, account
        if not since_last:
            account.take_peak()
            account.take_peak_blocks()
        self._first_serial = account.serial()
        self._start = self._peak = self._end = account.reader()()
        self._at_peak: list[Block] = []
        self._explained: tuple[Kept, ...] | None = None
        self._ended = False

    def so_far(self, base_bytes: int) -> Phase:
        self._catch_up()
        largest = group_blocks(self._at_peak) if self._explained is None else self._explained
        start = self._start + (0 if self.name in ("init", "load") else base_bytes)
        return Phase(self.name, start, self._peak + base_bytes, self._end + base_bytes, largest)

    def end(self) -> None:
        self._catch_up()
        self._ended = True
        if (
            self.name == "load" and self._peak > self._end
        ):  # what matters there is what did not stay
            staying = set(self._account.blocks())
            self._at_peak = [block for block in self._at_peak if block not in staying]

    def explain_what_stayed(self, roots: Callable[[], Roots]) -> None:
        self._catch_up()
        if self._explained is not None or self._end - self._start < _WORTH_EXPLAINING:
            return
        live = set(self._account.blocks())
        stayed = explain_blocks([block for block in self._at_peak if block in live], roots())
        passed = group_blocks(block for block in self._at_peak if block not in live)
        self._explained = tuple(sorted(stayed + passed, key=lambda kept: -kept.total_bytes))

    def _catch_up(self) -> None:
        if self._ended:
            return
        peak, blocks = self._account.take_peak(), self._account.take_peak_blocks()
        self._end = self._account.reader()()
        if peak > self._peak:
            self._peak, self._explained = peak, None
            self._at_peak = [b for b in blocks if not 0 < b.serial <= self._first_serial]
