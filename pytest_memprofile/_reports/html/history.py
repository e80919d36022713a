"""A page with a chart of each figure over a range of commits."""

from collections.abc import Iterator
from itertools import groupby

from pytest_memprofile._data.history import History, Point, Series, Step
from pytest_memprofile._data.sizes import format_change
from pytest_memprofile._reports.history import change_text, line_of, since, tally, value_text
from pytest_memprofile._reports.html.markup import Content, Html, preformatted, tag
from pytest_memprofile._reports.html.page import document

_WIDTH, _HEIGHT = 460, 130
_LEFT, _RIGHT, _TOP, _BOTTOM = 78.0, 452.0, 14.0, 106.0


def render_history(history: History) -> str:
    first, last = (point.commit[:10] for point in (history.points[0], history.points[-1]))
    title = f"Memory from {first} to {last}"
    header = tag(
        "header",
        "",
        tag("p", "label", "pytest-memprofile"),
        tag("h1", "", title),
        tag("p", "muted", tally(history)),
    )
    ordered = sorted(history.series, key=_owner)
    cards = [_instance(history, list(series)) for _, series in groupby(ordered, _owner)]
    events = [_event(point) for point in history.points if point.alarms or point.problems]
    listed = _card("Alarms, and what could not run", events) if events else None
    return document(title, header, listed, cards)


def _owner(series: Series) -> tuple[str, str, str]:
    return series.test, series.instance, series.device


def _card(heading: str, *body: Content) -> Html:
    summary = tag("summary", "", tag("h2", "", heading))
    return tag("details", "test", summary, tag("div", "body", body), open=True)


def _instance(history: History, series: list[Series]) -> Html:
    moved = [_figure(history, each) for each in series if each.steps]
    level = [_figure(history, each) for each in series if not each.steps]
    rest = tag("summary", "muted", f"{len(level)} figures did not move")
    return _card(
        f"{series[0].test}, {series[0].instance}",
        tag("div", "charts", moved) if moved else None,
        tag("details", "", rest, tag("div", "charts", level)) if level else None,
    )


def _figure(history: History, series: Series) -> Html:
    values = list(series.values.values())
    ends = dict.fromkeys(value_text(series, value) for value in (values[0], values[-1]))
    caption = tag(
        "figcaption", "", tag("h4", "", series.figure), tag("span", "muted", " → ".join(ends))
    )
    steps = (
        tag(
            "li",
            _tone(series, step),
            tag("b", "result", f"{number}. {change_text(series, step)}"),
            tag("span", "", _commit(history.points[step.position]), tag("code", "", line_of(step))),
        )
        for number, step in enumerate(series.steps, 1)
    )
    return tag("figure", "", caption, _chart(history, series), tag("ul", "steps", steps))


def _chart(history: History, series: Series) -> Html:
    low, high = min(series.values.values()), max(series.values.values())

    def x(position: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * position / max(len(history.points) - 1, 1)

    def y(value: int) -> float:
        # A figure with no step is drawn level, so that a few bytes do not look like one.
        return _BOTTOM - (_BOTTOM - _TOP) * ((value - low) / (high - low) if series.steps else 0.5)

    def marks() -> Iterator[Html]:
        labels = {
            value: value_text(series, value) for value in (low if series.steps else high, high)
        }
        if len(set(labels.values())) < len(labels):
            labels[high] = format_change(high - low)
        for value, label in labels.items():
            yield tag("line", "grid", x1=_LEFT, x2=_RIGHT, y1=y(value), y2=y(value))
            yield tag("text", "end", label, x=_LEFT - 10, y=y(value) + 3.5)
        (start, first), *rest = series.values.items()
        course = "".join(f"H{x(at):.1f}V{y(value):.1f}" for at, value in rest)
        yield tag("path", "course", d=f"M{x(start):.1f} {y(first):.1f}{course}")
        for at in set(range(len(history.points))) - series.values.keys():
            unmeasured = tag("title", "", f"not measured: {_commit(history.points[at])}")
            yield tag("text", "", "×", unmeasured, x=x(at), y=_BOTTOM + 9)
        for number, step in enumerate(series.steps, 1):
            cx, cy = x(step.position), y(series.values[step.position])
            about = (
                change_text(series, step),
                _commit(history.points[step.position]),
                line_of(step),
            )
            yield tag(
                "g",
                f"step {_tone(series, step)}",
                tag("title", "", ", ".join(filter(None, about))),
                tag("circle", cx=cx, cy=cy, r=7),
                tag("text", "", str(number), x=cx, y=cy + 3.5),
            )
        yield tag("text", "start", history.points[0].commit[:10], x=_LEFT, y=_HEIGHT - 3)
        yield tag("text", "end", history.points[-1].commit[:10], x=_RIGHT, y=_HEIGHT - 3)

    return tag(
        "svg", "", marks(), viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=series.figure
    )


def _tone(series: Series, step: Step) -> str:
    more_is_better = series.figure.startswith(("KV cache", "budget"))
    return "pass" if (step.change > 0) == more_is_better else "fail"


def _commit(point: Point) -> str:
    return f"{point.commit[:10]} {point.subject}{since(point)}"


def _event(point: Point) -> Html:
    lines = (line for text in (*point.problems, *point.alarms) for line in text.split("\n"))
    tone = "fail" if point.alarms else "warn"
    return tag("div", f"finding {tone}", tag("p", "headline", _commit(point)), preformatted(lines))
