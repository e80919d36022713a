"""The geometry of small SVG charts. Each names the macro of charts.html that draws it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_memprofile._data.profile import Phase, PhaseName
from pytest_memprofile._data.sections import Sections, held_after, held_at_peak
from pytest_memprofile._data.sizes import MiB, format_change, format_size

_MAX_BARS = 128


class _Chart:
    """Maps bytes to a height. Always holds zero."""

    width, height = 460, 160
    left, right, top, bottom, gap = 62.0, 456.0, 18.0, 138.0, 6

    def __init__(self, values: Iterable[int], *, signed: bool = False) -> None:
        values = [0, *values]
        self._low, self._high = low, high = min(values), max(values)
        self.grid = [
            (self.y(size), format_change(size) if signed and size else format_size(size))
            for size in dict.fromkeys((low, (low + high) // 2, high))
        ]

    def y(self, size: float) -> float:
        share = (size - self._low) / (self._high - self._low or 1)
        return self.bottom - share * (self.bottom - self.top)

    def _outline(self, x: float, width: float, size: int) -> str:
        """A bar from zero to `size`, as part of a path."""
        return f"M{x:.1f} {self.y(0):.1f}V{self.y(size):.1f}h{width:.1f}V{self.y(0):.1f}z"


class PhasesChart(_Chart):
    """Each phase's peak, and within it what was still held at the phase's end."""

    macro = "phases"

    def __init__(self, phases: Sequence[Phase], budget: int | None) -> None:
        super().__init__([budget or 0, *(phase.peak_bytes for phase in phases)])
        step = (self.right - self.left) / len(phases)
        self.budget, self._width = budget, min(step * 0.6, 72.0)
        self.columns = [(self.left + step * (at + 0.5), phase) for at, phase in enumerate(phases)]

    def column(self, middle: float, size: int) -> str:
        return self._outline(middle - self._width / 2, self._width, size)


class _Peak(NamedTuple):
    phase: PhaseName
    x: float
    y: float
    name_y: float
    label: str
    has_risen: bool


class RunChart(_Chart):
    """Tensors at each phase's peak and end, as a line for this run and one for its baseline."""

    macro = "run"

    def __init__(self, phases: Sequence[PhaseName], head: Sections, base: Sections | None) -> None:
        self._phases, self.now = phases, _course(phases, head)
        self.before = None if base is None else _course(phases, base)
        super().__init__([*self.now, *(self.before or ())])

    def points(self, sizes: list[int]) -> str:
        return " ".join(f"{self._x(at):.1f},{self.y(size):.1f}" for at, size in enumerate(sizes))

    def peaks(self) -> Iterator[_Peak]:
        for number, phase in enumerate(self._phases):
            at = 2 * number + 1
            now, before = self.now[at], (self.before or self.now)[at]
            label = format_size(now) if abs(now - before) < MiB else format_change(now - before)
            # Many names take turns on two rows.
            row = self.bottom + (16 if len(self._phases) <= 6 else 10 + 10 * (number % 2))
            yield _Peak(
                phase, self._x(at), self.y(max(now, before)), row, label, now - before >= MiB
            )

    def _x(self, at: int) -> float:
        return self.left + at * ((self.right - self.left) / (len(self.now) - 1))


def _course(phases: Sequence[PhaseName], sections: Sections) -> list[int]:
    # A watched module has its weights from the start.
    course = [0 if "load" in phases else sum(held_after(sections, "load").values())]
    for phase in phases:
        course += (sum(held(sections, phase).values()) for held in (held_at_peak, held_after))
    return course


class GrowthChart(_Chart):
    """What is held at each step above the first, beside the slope that the baseline has."""

    macro = "growth"

    def __init__(
        self, held: Sequence[int], first: str, last: str, baseline_step: int | None, alarming: bool
    ) -> None:
        self.first, self.last, self.is_alarming = first, last, alarming
        self.start, self.rises = held[0], [size - held[0] for size in held]
        steps, count = len(held) - 1, min(len(held), _MAX_BARS)
        self.expected = None if baseline_step is None else baseline_step * steps
        super().__init__([*self.rises, self.expected or 0], signed=True)
        self.step = step = (self.right - self.left) / count
        shown = (self.rises[round(at * steps / max(count - 1, 1))] for at in range(count))
        self.bars = "".join(
            self._outline(self.left + step * (at + 0.12), step * 0.76, size)
            for at, size in enumerate(shown)
        )
