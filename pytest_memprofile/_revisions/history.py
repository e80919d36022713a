"""Measures a range of commits, and finds where each figure moved."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_memprofile._checks.case import Case
from pytest_memprofile._checks.changes import changes_in
from pytest_memprofile._data.figures import figures_of
from pytest_memprofile._data.history import History, Point, Series, Step
from pytest_memprofile._data.places import Change
from pytest_memprofile._data.policy import Policy, Tolerance
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.report import Report
from pytest_memprofile._data.sizes import KiB
from pytest_memprofile._reports.digest import Digest
from pytest_memprofile._revisions.comparison import compare, has_run
from pytest_memprofile._revisions.git import Revision
from pytest_memprofile._revisions.pairs import judge_pair
from pytest_memprofile._revisions.runner import Measured, Runner
from pytest_memprofile._revisions.venvs import Say

# Each figure's name in a chart, and the figure whose places explain it.
_FIGURES = {
    "weights_bytes": ("weights", "weights_bytes"),
    "buffers_bytes": ("buffers", "buffers_bytes"),
    "load_overshoot_bytes": ("loading's overshoot", "load_overshoot_bytes"),
    "startup_activation_bytes": ("activation in the profile run", "startup_activation_bytes"),
    "startup_peak_bytes": ("start-up's peak", "startup_peak_bytes"),
    "requests_activation_bytes": ("activation in requests", "requests_activation_bytes"),
    "requests_kept_bytes": ("kept by requests", "requests_kept_bytes"),
    "requests_peak_bytes": ("requests' peak", "requests_peak_bytes"),
    "budget_bytes": ("budget", None),
    "kv_cache_bytes": ("KV cache", "startup_peak_bytes"),
    "kv_cache_tokens": ("KV cache tokens", "startup_peak_bytes"),
    "fragmentation_bytes": ("fragmentation", None),
    "sleep_left_bytes": ("held while asleep", None),
}
_AFTER_CLOSE = "held after close"
_SMALLEST_STEP, _SMALLEST_STEP_PER_LAYER = 256 * KiB, 16 * KiB


def evenly(revisions: Sequence[Revision], count: int | None) -> list[Revision]:
    """With the last, since the range's start is measured besides."""
    if count is None or count >= len(revisions):
        return list(revisions)
    return [revisions[(n * len(revisions)) // count - 1] for n in range(1, count + 1)]


def measure_range(runner: Runner, revisions: Sequence[Revision], say: Say) -> History:
    history, last = History(), None
    series: dict[tuple[str, ...], Series] = {}
    profiles: dict[tuple[str, ...], Profile] = {}
    for position, revision in enumerate(revisions):
        say(f"[{position + 1}/{len(revisions)}] {revision} {revision.subject}")
        run = runner.measure(revision, newest=revisions[-1], since=last)
        point = _point(runner, last, (revision, run))
        history.points.append(point)
        for line in (*point.problems, *point.alarms):
            say(f"  {line.splitlines()[0]}")
        for record in filter(has_run, run.report.tests):
            for profile in record.instances:
                owner = record.id, profile.key, profile.device
                for name, value, explained_by in _values(profile):
                    each = series.setdefault((*owner, name), Series(*owner, name))
                    _add(
                        each, position, value, _largest(profiles.get(owner), profile, explained_by)
                    )
                profiles[owner] = profile
        last = (revision, run) if point.measured else last
    history.series.extend(series.values())
    return history


def _point(runner: Runner, last: Measured | None, now: Measured) -> Point:
    revision, run = now
    point = Point(revision.commit, revision.subject)
    if run.problem:
        return replace(point, problems=(f"could not run: {run.problem}",), measured=False)
    report = (
        judge_pair(runner, last, now) if last else compare(Report(), run.report, same_tests=True)
    )
    notable = Digest(report).notable if last else []
    return replace(
        point,
        commits=len(runner.repository.line_between(last[0], revision)) if last else 1,
        problems=tuple(
            f"{u.test}: {u.reason}".removeprefix(": ") for u in report.uncompared if last or u.test
        ),
        alarms=tuple(
            f"{f.record.id}: {f.verdict.check}: {f.verdict.message}" for f in notable if f.fails
        ),
        measured=any(record.instances and has_run(record) for record in run.report.tests),
    )


def _values(profile: Profile) -> Iterator[tuple[str, int, str | None]]:
    figures = figures_of(profile)
    for figure, (name, explained_by) in _FIGURES.items():
        if (value := getattr(figures, figure)) is not None:
            yield name, value, explained_by
    for stack in profile.stacks:
        phase = stack.phase.replace("_", " ")
        yield f"{stack.path} in {phase}, per layer", stack.growth_bytes_per_layer, None
    if profile.teardown:
        yield _AFTER_CLOSE, profile.teardown.left_bytes, _AFTER_CLOSE


def _add(series: Series, position: int, value: int, largest: Change | None) -> None:
    change = value - next(reversed(series.values.values()), value)
    least = _SMALLEST_STEP_PER_LAYER if series.figure.endswith("layer") else _SMALLEST_STEP
    if abs(change) >= (1 if series.counts_tokens else least):
        series.steps.append(Step(position, change, largest))
    series.values[position] = value


def _largest(before: Profile | None, now: Profile, figure: str | None) -> Change | None:
    if before is None or figure is None:
        return None
    if figure == _AFTER_CLOSE:
        ends = [profile.teardown for profile in (before, now) if profile.teardown]
        kept = max(ends, key=lambda end: end.left_bytes).kept
        placed = (
            Change(group.place.name, "grown", group.total_bytes, group.place.line, group.holder)
            for group in kept
            if group.place
        )
        return next(placed, None)
    case = Case(now, figures_of(now), figures_of(before), Policy(), Tolerance())
    if None in (getattr(case.figures, figure), getattr(case.baseline, figure)):
        return None
    return next((change for change in changes_in(case, figure) if change.kind != "net"), None)
