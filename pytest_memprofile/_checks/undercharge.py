"""`undercharge`: what an engine holds and its own arithmetic leaves out, against the baseline."""

from dataclasses import dataclass, replace

from pytest_memprofile._checks.case import (
    JUDGED_EARLIER,
    NOT_YET_RECORDED,
    Case,
    Finding,
    Why,
    not_measured,
)
from pytest_memprofile._checks.changes import changes_in
from pytest_memprofile._data.places import Change
from pytest_memprofile._data.profile import Sizing


@dataclass(frozen=True)
class Undercharge:
    sizing: Sizing
    size: int
    stored: int
    # Of a failure: the engine's figure that has fallen furthest behind, and its shortfall.
    figure: str = ""
    figure_bytes: int = 0
    stored_figure_bytes: int = 0
    changes: tuple[Change, ...] = ()


def undercharge(case: Case) -> Finding:
    profile, now = case.profile, case.figures.undercharged
    if profile.sizing is None or now is None:
        return not_measured(Why.NOT_SIZED)
    if not profile.first_test:
        return JUDGED_EARLIER
    if case.baseline is None:
        return not_measured(Why.NO_BASELINE)
    if (stored := case.baseline.undercharged) is None:
        return NOT_YET_RECORDED
    # To charge too much costs only KV cache, which `kv_floor` holds.
    size, before = (max(sum(each.values()), 0) for each in (now, stored))
    allowed = before + case.tolerance.of(before)
    grounds = Undercharge(profile.sizing, size, before)
    if size <= allowed:
        return Finding("pass", grounds, size, allowed)
    figure = max(now, key=lambda name: now[name] - stored.get(name, 0))
    changes = changes_in(case, "weights_bytes") if figure == "weights" else ()
    grounds = replace(
        grounds,
        figure=figure,
        figure_bytes=now[figure],
        stored_figure_bytes=stored.get(figure, 0),
        changes=changes,
    )
    return Finding("fail", grounds, size, allowed, needs_baseline=True)
