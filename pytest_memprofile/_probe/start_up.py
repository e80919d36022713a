"""The phases of an instance's start-up, as they ended."""

from dataclasses import replace

from pytest_memprofile._data.profile import Phase, PhaseName
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._meters.protocol import Account, Block
from pytest_memprofile._probe.holders import Roots
from pytest_memprofile._probe.retention import explain_blocks

_AFTER_SIZING = ("graph_capture", "warm_up")  # what these keep is in no budget, so it is named


class StartUpLog:
    def __init__(self, account: Account) -> None:
        self._account = account
        self.phases: list[Phase] = []
        self.last_serial = 0  # of its blocks
        self.kv_cache_outside_torch = 0
        self.explains = True
        self._named: set[Block] = set()  # alive as warm-up began, or named by a phase since
        self._before_nested: set[Block] = set()

    def begin(self, name: PhaseName) -> None:
        if name in _AFTER_SIZING:
            self._named = set(self._account.blocks())

    def begin_nested(self, name: PhaseName) -> None:
        if name in _AFTER_SIZING:
            self._before_nested = set(self._account.blocks())

    def add(self, phase: Phase, roots: Roots) -> None:
        if phase.name in _AFTER_SIZING:
            phase, self._named = self._with_kept(phase, set(), roots), set()
        self.phases.append(phase)

    def add_nested(self, phase: Phase, roots: Roots) -> None:
        """Of like phases that keep nothing, the highest stands for all."""
        if phase.name in _AFTER_SIZING:
            phase = self._with_kept(phase, self._before_nested, roots)
        like = [earlier for earlier in self.phases if earlier.name == phase.name]
        if not like or phase.kept:
            self.phases.append(phase)
        elif not like[-1].kept and phase.peak_bytes > like[-1].peak_bytes:
            self.phases[self.phases.index(like[-1])] = phase

    def add_kv_cache_outside_torch(self, size: int, in_torch: int) -> None:
        made = next(at for at, phase in enumerate(self.phases) if phase.name == "kv_cache")
        self.phases[made:] = [replace(each, kv_cache_bytes=in_torch) for each in self.phases[made:]]
        self.kv_cache_outside_torch = size

    def idle_bytes(self) -> int:
        """What it held in torch's allocator as start-up ended."""
        return self.phases[-1].end_bytes - self.kv_cache_outside_torch

    def _with_kept(self, phase: Phase, before: set[Block], roots: Roots) -> Phase:
        new = set(self._account.blocks()) - before - self._named
        self._named |= new
        if not self.explains or sum(block.size for block in new) < MiB:
            return phase
        return replace(phase, kept=explain_blocks(new, roots))
