"""A range of commits as lines of text, and the words that its page shares with them."""

from collections.abc import Iterator

from pytest_memprofile._data.history import History, Point, Series, Step
from pytest_memprofile._data.sizes import format_change, format_size
from pytest_memprofile._reports.digest import plural


def history_lines(history: History) -> Iterator[str]:
    for position, point in enumerate(history.points):
        steps = steps_at(history, position)
        if steps or point.problems or point.alarms:
            yield f"{point.commit[:10]} {point.subject}{since(point)}"
            yield from (f"  {text.splitlines()[0]}" for text in point.problems)
            yield from (f"  FAIL {text.splitlines()[0]}" for text in point.alarms)
        for series, step in steps:
            what = f"{series.figure} of {series.instance} in {series.test}"
            where = f", at {line_of(step)}" if step.largest else ""
            yield f"  {change_text(series, step):>12}  {what}{where}"
    yield tally(history)


def steps_at(history: History, position: int) -> list[tuple[Series, Step]]:
    return [
        (each, step) for each in history.series for step in each.steps if step.position == position
    ]


def tally(history: History) -> str:
    points = history.points
    whole = sum(point.measured and not point.problems for point in points)
    alarms = sum(bool(point.alarms) for point in points)
    devices = ", ".join(sorted({series.device for series in history.series})) or "no device"
    commits = plural(len(points), "commit")
    return f"{whole} of {commits} ran whole, on {devices}; {alarms} raised an alarm"


def since(point: Point) -> str:
    return (
        f" (or one of the {plural(point.commits - 1, 'commit')} before it)"
        if point.commits > 1
        else ""
    )


def value_text(series: Series, value: int) -> str:
    return f"{value:,}" if series.counts_tokens else format_size(value)


def change_text(series: Series, step: Step) -> str:
    return f"{step.change:+,}" if series.counts_tokens else format_change(step.change)


def line_of(step: Step) -> str:
    return str(step.largest.line or step.largest.name) if step.largest else ""
