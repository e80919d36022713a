"""The memory that a process allocates outside any instance's work."""

from collections.abc import Collection

from pytest_memprofile._data.places import Place
from pytest_memprofile._data.profile import Call, Refusal, Teardown
from pytest_memprofile._meters.protocol import Meter
from pytest_memprofile._probe.holders import Roots
from pytest_memprofile._probe.leftovers import left_outside
from pytest_memprofile._probe.places import PlaceLog
from pytest_memprofile._probe.tracing import LARGE


class Unowned:
    def __init__(
        self, meter: Meter, name: str, *, from_the_start: bool = False, trace_from: int = LARGE
    ) -> None:
        self.meter, self._name = meter, name
        self._account = meter.open_default_account(from_the_start=from_the_start)
        self._account.trace(trace_from)
        self._places = PlaceLog(self._account)
        self._highest = Call(name, 0, 0)
        self.refusals: tuple[Refusal, ...] = ()

    @property
    def places(self) -> dict[str, Place]:
        return dict(self._places.known)

    def held_bytes(self) -> int:
        return self._account.usage().requested

    def on_device(self) -> int:
        return self._account.usage().on_device

    def adopt(self, addresses: Collection[int]) -> None:
        """An instance counts the blocks at these addresses from now on."""
        self.highest(addresses)

    def highest(self, adopted: Collection[int] = ()) -> Call:
        account = self._account
        peak, blocks = account.take_peak(), account.take_peak_blocks()
        if adopted:
            peak -= sum(block.size for block in account.blocks() if block.address in adopted)
            blocks = [block for block in blocks if block.address not in adopted]
            account.give_up(adopted)
            account.take_peak()
        if refused := account.take_refused():
            self.refusals = (Refusal(refused.size, refused.free, "requests", refused.line),)
        if peak > self._highest.peak_bytes:
            blocks = blocks or account.blocks()  # some of its peak, at least
            self._highest = Call(self._name, peak, peak, self._places.total(blocks))
        return self._highest

    def describe(self, roots: Roots) -> None:
        self._places.describe(roots)

    def left_outside(self, holders: Roots) -> Teardown:
        return left_outside(holders, self._account)

    def begin_again(self) -> None:
        self.highest()
        self._highest, self.refusals = Call(self._name, 0, 0), ()

    def close(self) -> None:
        self._account.close()
