"""Real devices that a virtual one can take after."""

from dataclasses import dataclass
from typing import Literal

from pytest_memprofile._data.sizes import GiB


@dataclass(frozen=True)
class Preset:
    model: str
    vendor: Literal["ascend", "nvidia"]
    total_bytes: int


PRESETS = {
    "910b3": Preset("Ascend910B3", "ascend", round(60.96 * GiB)),
}
