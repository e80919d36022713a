"""Each device as a bar of its instances against their budgets."""

from collections.abc import Iterable
from typing import NamedTuple

from pytest_memprofile._data.profile import Profile


class Bar:
    def __init__(self, profile: Profile) -> None:
        self.profile, self.parts = profile, _parts(profile)
        budget = profile.budget_bytes or 0
        self.extent = max(profile.peak_bytes, budget)
        # Parts that did not peak together can add up to more than the peak.
        self.together = max(profile.peak_bytes, sum(size for _, _, size in self.parts))
        # The budget covers neither graphs nor what the driver took before it began.
        self.excess = self.extent - profile.graph_bytes - profile.driver_bytes - budget


class DeviceBars(NamedTuple):
    label: str
    number: int
    bars: list[Bar]

    @property
    def total(self) -> int:
        return self.bars[0].profile.device_info.total_bytes

    @property
    def scale(self) -> int:
        """Instances that ran one after another can add up to more than the device."""
        return max(self.total, sum(bar.extent for bar in self.bars))


def device_bars(profiles: Iterable[Profile]) -> list[DeviceBars]:
    devices: dict[tuple[str, int], list[Bar]] = {}
    for profile in profiles:
        devices.setdefault((profile.device, profile.device_info.index), []).append(Bar(profile))
    return [DeviceBars(*device, devices[device]) for device in sorted(devices)]


def _parts(profile: Profile) -> list[tuple[str, str, int]]:
    parts = [
        ("weights", "weights", profile.weights_bytes),
        ("activation", "activation", profile.activation_bytes),
        ("cache", "KV cache", profile.kv_cache_bytes or 0),
        ("graphs", "graphs", profile.graph_bytes),
        ("outside", "outside torch", profile.outside_torch_bytes),
    ]
    parts.append(("other", "other", profile.peak_bytes - sum(size for _, _, size in parts)))
    return [(kind, name, size) for kind, name, size in parts if size > 0]
