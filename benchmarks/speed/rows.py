"""One line of the table, and the interval of its figure."""

import importlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from scipy import stats

_TRIMMED = 0.2  # of the samples at each end, since a shared machine stalls now and then


@dataclass(frozen=True)
class Row:
    what: str
    samples: Sequence[float]  # each from a pair timed back to back, so that drift cancels
    unit: str = "×"
    at_most: float | None = None

    @property
    def value(self) -> float:
        return float(stats.trim_mean(self.samples, _TRIMMED))

    @property
    def interval(self) -> tuple[float, float]:
        """At 95%. A figure that is counted and not timed has one sample."""
        if len(self.samples) == 1:
            return self.value, self.value
        low, high = stats.mstats.trimmed_mean_ci(self.samples, (_TRIMMED, _TRIMMED))
        return float(low), float(high)

    @property
    def verdict(self) -> str:
        if self.at_most is None:
            return ""
        low, high = self.interval
        return "met" if high <= self.at_most else "missed" if low > self.at_most else "not settled"

    def __str__(self) -> str:
        digits = 1 if abs(self.value) > 2 else 3
        interval = " to ".join(f"{end:.{digits}f}" for end in self.interval)
        target = "" if self.at_most is None else f"{self.at_most:g}{self.unit}, {self.verdict}"
        return f"| {self.what} | {self.value:.{digits}f}{self.unit} | {interval} | {target} |"


HEADING = "| what | measured | 95% interval | target |\n| --- | --- | --- | --- |"


def exit_status(rows: Iterable[Row]) -> int:
    return int(any(row.verdict == "missed" for row in rows))


def on_against_off(seconds: Callable[[bool], float], *, pairs: int) -> list[float]:
    ratios = []
    for pair in range(pairs):
        times = {probed: seconds(probed) for probed in (True, False)[:: -1 if pair % 2 else 1]}
        ratios.append(times[True] / times[False])
    return ratios


def rows_of(part: str) -> list[Row]:
    os.dup2(2, 1)  # only the table goes to stdout
    return list(importlib.import_module(f"benchmarks.speed.{part}").measure())
