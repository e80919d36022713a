"""`undercharge`: what an engine holds and its own arithmetic leaves out, against the baseline."""

from pytest_memprofile._checks.case import (
    JUDGED_EARLIER,
    NOT_YET_RECORDED,
    Case,
    Finding,
    message,
    not_measured,
)
from pytest_memprofile._checks.changes import change_lines, changes_in
from pytest_memprofile._checks.evidence import context_changes, sizing_lines
from pytest_memprofile._data.sizes import format_size


def undercharge(case: Case) -> Finding:
    profile, now = case.profile, case.figures.undercharged
    if profile.sizing is None or now is None:
        return not_measured("the instance did not size a KV cache from a profile run")
    if not profile.first_test:
        return JUDGED_EARLIER
    if case.baseline is None:
        return not_measured("there is no baseline")
    if (stored := case.baseline.undercharged) is None:
        return NOT_YET_RECORDED
    # To charge too much costs only KV cache, which `kv_floor` holds.
    size, before = (max(sum(each.values()), 0) for each in (now, stored))
    allowed = before + case.tolerance.of(before)
    text = f"{profile.name} holds {format_size(size)} that it did not charge itself"
    if size <= allowed:
        return Finding("pass", f"{text} (baseline {format_size(before)})", size, allowed)
    figure = max(now, key=lambda name: now[name] - stored.get(name, 0))
    gap = (
        f"the engine's figure for {figure} is {format_size(now[figure])} too low, "
        f"where it was {format_size(stored.get(figure, 0))}"
    )
    changes = changes_in(case, "weights_bytes") if figure == "weights" else ()
    evidence = [
        ("figure", gap),
        *change_lines(changes, profile),
        *sizing_lines(profile.sizing),
        *([("where", profile.sizing.line)] if profile.sizing.line else []),
        *context_changes(case),
        (
            "fix",
            "allocate it where the engine measures that figure; the KV cache has taken its room",
        ),
    ]
    headline = f"{text}, {format_size(size - before)} more than in its baseline"
    return Finding("fail", message(headline, evidence), size, allowed, needs_baseline=True)
