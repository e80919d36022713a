"""Memory that this process holds on one device outside torch's allocator, by owner.

Only the driver knows the amount, and asking can take a second. The device's free memory is quick
to read, but has other processes in it. So free memory says when to ask, and in whose turn the
growth came; the driver says how much of it was this process's.
"""

from collections import Counter
from collections.abc import Callable

from pytest_memprofile._meters.accelerator.allocator import Allocator
from pytest_memprofile._meters.accelerator.attribution import Attribution
from pytest_memprofile._meters.accelerator.owners import Owner


class OutsideTorch:
    def __init__(
        self,
        allocator: Allocator,
        attribution: Attribution,
        index: int,
        note: Callable[[str], None],
        *,
        process_owner: Owner | None,
    ) -> None:
        self._allocator, self._attribution = allocator, attribution
        self._index, self._note = index, note
        self.process_owner = process_owner  # has the context, and what comes between turns
        self._unexplained = self._read_unexplained()
        self._growth = Counter[Owner | None]()  # of `_unexplained`, since the driver was asked
        self._doubt: str | None = None  # why the driver could not say, last time
        self._ask_again = False
        self._total = self._ask_driver()
        self._charged = self._charged_in_turn_of(attribution.running)
        self._shares = Counter[Owner | None]({process_owner: self._total or 0})

    def switch(self, owner: Owner | None) -> None:
        charged = self._charged_in_turn_of(owner)
        if charged is not self._charged:
            self._sample()
            self._charged = charged

    def estimate(self, owner: Owner) -> int:
        """Without asking the driver, so with any growth of other processes since it was asked."""
        self._sample()
        return self._shares[owner] + self._growth[owner]

    def bytes_of(self, owner: Owner) -> int:
        """Negative if the owner has unmapped enough of what torch counts, as in a sleep."""
        self._sample()
        if self._ask_again or any(self._growth.values()):
            total = self._ask_driver()
            if total is not None and self._total is not None:
                self._remove_neighbours(self._growth.total() - (total - self._total), owner)
            self._total = total
            self._shares.update(self._growth)
            self._growth.clear()
        if self._doubt:
            self._note(
                f"{self._doubt}, so memory outside torch is the fall in the device's free memory "
                "while the instance ran: the driver's context is missing from it, and another "
                "process's growth may be in it"
            )
        return self._shares[owner]

    def _charged_in_turn_of(self, owner: Owner | None) -> Owner | None:
        # Without the driver, nothing could take a neighbour's growth in a gap off again.
        return owner or (None if self._doubt else self.process_owner)

    def _remove_neighbours(self, excess: int, asking: Owner) -> None:
        """Take other processes' growth off the gaps first, and then off the largest claims."""
        for owner in sorted(self._growth, key=lambda o: (o is not None, -abs(self._growth[o]))):
            if self._growth[owner] * excess > 0:
                cut = min(self._growth[owner], excess, key=abs)
                self._growth[owner] -= cut
                excess -= cut
        self._growth[self._charged or asking] -= excess

    def _sample(self) -> None:
        unexplained = self._read_unexplained()
        self._growth[self._charged] += unexplained - self._unexplained
        self._unexplained = unexplained

    def _read_unexplained(self) -> int:
        return self._allocator.used_bytes(self._index) - self._reserved()

    def _reserved(self) -> int:
        return self._attribution.readings[self._index].now.reserved

    def _ask_driver(self) -> int | None:
        before = self._reserved()
        answer = self._allocator.process_bytes(self._index, before)
        self._attribution.read()  # the driver is slow, and the engine may have allocated meanwhile
        self._ask_again = self._reserved() != before
        self._doubt = answer if isinstance(answer, str) else None
        return None if isinstance(answer, str) else answer - max(before, self._reserved())
