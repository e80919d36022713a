"""Who has the device when it is at its fullest, in each phase of one instance."""

from pytest_memprofile._data.profile import SERVING, Occupancy, PhaseName
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._meters.protocol import Account, Meter

_WORTH_A_LOOK = 16 * MiB  # the instance's own share takes a snapshot to read


class OccupancyLog:
    def __init__(self, meter: Meter, account: Account) -> None:
        self._meter, self._account = meter, account
        self._fullest: dict[PhaseName, Occupancy] = {}
        self._looked_at: dict[PhaseName, int] = {}
        self._least_others: dict[bool, int] = {}  # by whether it was serving

    @property
    def fullest(self) -> tuple[Occupancy, ...]:
        return tuple(self._fullest.values())

    @property
    def least_others_bytes(self) -> int | None:
        return min(self._least_others.values(), default=None)

    def sample(self, phase: PhaseName, given_back: int) -> None:
        """Call as some work ends. `given_back` is how much more it held at its peak."""
        device = self._account.device
        if not device.total_bytes:  # it failed before it had chosen one
            return
        used = self._meter.device_used_bytes(device.index)
        if used + given_back < self._looked_at.get(phase, -_WORTH_A_LOOK) + _WORTH_A_LOOK:
            return
        self._looked_at[phase] = used + given_back
        usage = self._account.usage()
        idle = (usage.reserved or usage.allocated) - usage.allocated
        own, others = usage.on_device + max(given_back - idle, 0), max(used - usage.on_device, 0)
        known = self._fullest.get(phase)
        if known is None or own + others > known.own_bytes + known.others_bytes:
            self._fullest[phase] = Occupancy(phase, own, others)
        is_serving = phase in SERVING
        self._least_others[is_serving] = min(self._least_others.get(is_serving, others), others)

    def next_test(self) -> None:
        for phase in SERVING:
            self._fullest.pop(phase, None)
            self._looked_at.pop(phase, None)
        self._least_others.pop(True, None)
