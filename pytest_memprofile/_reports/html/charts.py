"""Small SVG charts. Their colours come from the style sheet, so they follow the theme."""

from collections.abc import Iterable, Iterator, Sequence

from pytest_memprofile._data.profile import Phase, PhaseName
from pytest_memprofile._data.sections import Sections, held_after, held_at_peak
from pytest_memprofile._data.sizes import MiB, format_change, format_size
from pytest_memprofile._reports.html.markup import Content, Html, tag

_WIDTH, _HEIGHT = 460, 160
_LEFT, _RIGHT, _TOP, _BOTTOM = 62.0, 456.0, 18.0, 138.0
_MAX_BARS = 128


class _Scale:
    """Maps bytes to a height. Always holds zero."""

    def __init__(self, values: Iterable[int]) -> None:
        values = [0, *values]
        self.low, self.high = min(values), max(values)

    def y(self, size: float) -> float:
        return _BOTTOM - (size - self.low) / (self.high - self.low or 1) * (_BOTTOM - _TOP)

    def grid(self, *, signed: bool) -> Iterator[Html]:
        for size in dict.fromkeys((self.low, (self.low + self.high) // 2, self.high)):
            y = self.y(size)
            label = format_change(size) if signed and size else format_size(size)
            yield tag("line", "grid", x1=_LEFT, x2=_RIGHT, y1=y, y2=y)
            yield tag("text", "end", label, x=_LEFT - 6, y=y + 3.5)

    def outline(self, x: float, width: float, size: int) -> str:
        """A bar from zero to `size`, as part of a path."""
        return f"M{x:.1f} {self.y(0):.1f}V{self.y(size):.1f}h{width:.1f}V{self.y(0):.1f}z"


def phases_chart(phases: Sequence[Phase], budget: int | None) -> Html:
    """Each phase's peak, and within it what was still held at the phase's end."""
    scale = _Scale([budget or 0, *(phase.peak_bytes for phase in phases)])
    step = (_RIGHT - _LEFT) / len(phases)
    width = min(step * 0.6, 72.0)
    marks: list[Content] = [scale.grid(signed=False)]
    labels: list[Content] = []
    for position, phase in enumerate(phases):
        middle, name = _LEFT + step * (position + 0.5), phase.name.replace("_", " ")
        peak, end = format_size(phase.peak_bytes), format_size(phase.end_bytes)
        bar = tag(
            "g",
            "",
            tag("title", "", f"{name}: peak {peak}, {end} at its end"),
            tag("path", "peak", d=scale.outline(middle - width / 2, width, phase.peak_bytes)),
            tag("path", "stays", d=scale.outline(middle - width / 2, width, phase.end_bytes)),
            tag("text", "", name, x=middle, y=_BOTTOM + 16),
        )
        marks.append(bar)
        labels.append(tag("text", "value", peak, x=middle, y=scale.y(phase.peak_bytes) - 5))
    if budget:
        y = scale.y(budget)
        marks.append(tag("line", "limit", x1=_LEFT, x2=_RIGHT, y1=y, y2=y))
    return _svg("memory over the phases", [marks, labels])


def run_chart(phases: Sequence[PhaseName], head: Sections, base: Sections | None) -> Html:
    """Tensors at each phase's peak and end, as a line for this run and one for its baseline."""
    now = _course(phases, head)
    before = None if base is None else _course(phases, base)
    scale = _Scale([*now, *(before or ())])
    step = (_RIGHT - _LEFT) / (len(now) - 1)

    def points(sizes: list[int]) -> str:
        return " ".join(f"{_LEFT + i * step:.1f},{scale.y(n):.1f}" for i, n in enumerate(sizes))

    floor = f"{_RIGHT:.1f},{scale.y(0):.1f} {_LEFT:.1f},{scale.y(0):.1f}"
    marks: list[Content] = [
        scale.grid(signed=False),
        tag("polygon", "peak", points=f"{points(now)} {floor}"),
        tag("polyline", "course", points=points(now)),
        tag("polyline", "limit", points=points(before)) if before else None,
    ]
    for at, phase in zip(range(1, len(now), 2), phases, strict=True):
        x, change = _LEFT + at * step, now[at] - before[at] if before else 0
        label = format_size(now[at]) if abs(change) < MiB else format_change(change)
        y = scale.y(max(now[at], before[at] if before else 0)) - 5
        # Many names take turns on two rows.
        row = _BOTTOM + (16 if len(phases) <= 6 else 10 + 10 * (at // 2 % 2))
        marks.append(tag("text", "", phase.replace("_", " "), x=x, y=row))
        marks.append(tag("text", "value risen" if change >= MiB else "value", label, x=x, y=y))
    return _svg("memory over the run", marks)


def _course(phases: Sequence[PhaseName], sections: Sections) -> list[int]:
    # A watched module has its weights from the start.
    course = [0 if "load" in phases else sum(held_after(sections, "load").values())]
    for phase in phases:
        course += (sum(held(sections, phase).values()) for held in (held_at_peak, held_after))
    return course


def growth_chart(
    held: Sequence[int], *, first: str, last: str, baseline_step: int | None, alarming: bool
) -> Html:
    """What is held at each step above the first, beside the slope that the baseline has."""
    rises = [size - held[0] for size in held]
    expected = None if baseline_step is None else baseline_step * (len(rises) - 1)
    scale = _Scale([*rises, expected or 0])
    count = min(len(rises), _MAX_BARS)
    shown = [rises[round(i * (len(rises) - 1) / max(count - 1, 1))] for i in range(count)]
    step = (_RIGHT - _LEFT) / count
    bars = "".join(
        scale.outline(_LEFT + step * (i + 0.12), step * 0.76, size) for i, size in enumerate(shown)
    )
    marks: list[Content] = [
        scale.grid(signed=True),
        tag("path", "grown" if alarming else "stays", d=bars),
        tag("text", "start", first, x=_LEFT, y=_BOTTOM + 16),
        tag("text", "end", last, x=_RIGHT, y=_BOTTOM + 16),
    ]
    if not any(rises):
        level = f"level at {format_size(held[0])}"
        marks.append(tag("text", "remark", level, x=(_LEFT + _RIGHT) / 2, y=(_TOP + _BOTTOM) / 2))
    if expected is not None:
        start, end = _LEFT + step / 2, _RIGHT - step / 2
        marks.append(tag("line", "limit", x1=start, x2=end, y1=scale.y(0), y2=scale.y(expected)))
    return _svg(f"{format_change(rises[-1])} from {first} to {last}", marks)


def _svg(label: str, marks: Content) -> Html:
    return tag("svg", "", marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=label)
