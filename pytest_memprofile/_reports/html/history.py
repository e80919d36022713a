"""A page with a chart of each figure over a range of commits."""

from itertools import groupby
from typing import NamedTuple

from pytest_memprofile._data.history import History, Point, Series, Step
from pytest_memprofile._data.sizes import format_change
from pytest_memprofile._reports.history import change_text, line_of, since, tally, value_text
from pytest_memprofile._reports.html.rendering import fill


def render_history(history: History) -> str:
    points, ordered = history.points, sorted(history.series, key=_owner)
    return fill(
        "history.html",
        title=f"Memory from {points[0].commit[:10]} to {points[-1].commit[:10]}",
        tally=tally(history),
        points=points,
        events=[point for point in points if point.alarms or point.problems],
        instances=[[_Chart(points, each) for each in own] for _, own in groupby(ordered, _owner)],
        commit=_commit,
        said_of=lambda point: "\n".join((*point.problems, *point.alarms)).split("\n"),
    )


def _owner(series: Series) -> tuple[str, str, str]:
    return series.test, series.instance, series.device


def _commit(point: Point) -> str:
    return f"{point.commit[:10]} {point.subject}{since(point)}"


class _Mark(NamedTuple):
    x: float
    y: float
    tone: str
    change: str
    commit: str
    line: str


class _Chart:
    width, height = 460, 130
    left, right, top, bottom, gap = 78.0, 452.0, 14.0, 106.0, 10

    def __init__(self, points: list[Point], series: Series) -> None:
        self.series, self._points, values = series, points, list(series.values.values())
        self._low, self._high = low, high = min(values), max(values)
        self.ends = list(dict.fromkeys(value_text(series, n) for n in (values[0], values[-1])))
        labels = {n: value_text(series, n) for n in (low if series.steps else high, high)}
        if len(set(labels.values())) < len(labels):
            labels[high] = format_change(high - low)
        self.grid = [(self._y(value), label) for value, label in labels.items()]
        (start, first), *rest = series.values.items()
        course = "".join(f"H{self.x(at):.1f}V{self._y(value):.1f}" for at, value in rest)
        self.course = f"M{self.x(start):.1f} {self._y(first):.1f}{course}"
        self.unmeasured = [at for at in range(len(points)) if at not in series.values]
        self.steps = list(map(self._mark, series.steps))

    def x(self, position: int) -> float:
        return self.left + (self.right - self.left) * position / max(len(self._points) - 1, 1)

    def _y(self, value: int) -> float:
        # A figure with no step is drawn level, so that a few bytes do not look like one.
        share = (value - self._low) / (self._high - self._low) if self.series.steps else 0.5
        return self.bottom - (self.bottom - self.top) * share

    def _mark(self, step: Step) -> _Mark:
        series, at = self.series, step.position
        more_is_better = series.figure.startswith(("KV cache", "budget"))
        tone = "pass" if (step.change > 0) == more_is_better else "fail"
        said = change_text(series, step), _commit(self._points[at]), line_of(step)
        return _Mark(self.x(at), self._y(series.values[at]), tone, *said)
