"""How strictly one test is judged: its config file's settings under its marker's."""

from dataclasses import dataclass, field
from typing import Literal

Missing = Literal["auto", "fail", "warn"]


@dataclass(frozen=True)
class Tolerance:
    """Allows the larger of a byte count and a share of some reference figure."""

    bytes: int = 0
    share: float = 0.0

    def of(self, reference: int) -> int:
        return max(self.bytes, round(self.share * abs(reference)))


@dataclass(frozen=True)
class Policy:
    tolerances: dict[str, Tolerance] = field(default_factory=dict)  # where not the default
    disabled: tuple[str, ...] = ()
    max_layer_growth: int | None = None
    missing_baseline: Missing = "auto"
    marked: bool = False  # the test carries the marker, so it asked to be gated
