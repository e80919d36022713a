"""One line of the table."""

import importlib
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    what: str
    value: float
    unit: str = "×"
    at_most: float | None = None

    @property
    def missed(self) -> bool:
        return self.at_most is not None and self.value > self.at_most

    def __str__(self) -> str:
        target = "" if self.at_most is None else f"{self.at_most:g}{self.unit}"
        mark = " (missed)" if self.missed else ""
        digits = 1 if self.value > 2 else 3
        return f"| {self.what} | {self.value:.{digits}f}{self.unit}{mark} | {target} |"


def paired_ratio(these: Sequence[float], those: Sequence[float]) -> float:
    """Each pair was timed back to back, so a drift in the machine's speed cancels."""
    return statistics.median(this / that for this, that in zip(these, those, strict=True))


def on_against_off(seconds: Callable[[bool], float], *, pairs: int) -> float:
    times: dict[bool, list[float]] = {True: [], False: []}
    for pair in range(pairs):
        for probed in (True, False)[:: -1 if pair % 2 else 1]:
            times[probed].append(seconds(probed))
    return paired_ratio(times[True], times[False])


def rows_of(part: str) -> list[Row]:
    os.dup2(2, 1)  # only the table goes to stdout
    return list(importlib.import_module(f"benchmarks.speed.{part}").measure())
