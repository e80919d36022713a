"""Finds the baselines that a run did not hold anything to, because of a skip or an xfail."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from pytest_memprofile._baselines import BaselineStore
from pytest_memprofile._baselines.unrecorded import BY_CHOICE
from pytest_memprofile._data.report import TestRecord, Uncompared
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._session.outcomes import Outcomes
from pytest_memprofile._verdicts.unfinished import work_left_out


def skipped_with_baselines(
    outcomes: Outcomes,
    tests: Sequence[TestRecord],
    store: BaselineStore,
    has_baseline: Callable[[str], bool],
) -> tuple[Uncompared, ...]:
    """`has_baseline` may know no more of a real device than its vendor."""
    devices = {profile.device for test in tests for profile in test.instances}
    found = dict(_in_subtests(outcomes, tests))
    for skip in outcomes.skips():
        with contextlib.suppress(MemprofileError):  # a test that runs says what the file lacks
            for test in _tests_under(skip.id, store):
                stored_on = {key.device for key in store.entries_of(test)}
                if has_baseline(test) and (not devices or devices & stored_on):
                    found[test] = _with_reason(BY_CHOICE[skip.outcome], skip.reason)
    return tuple(
        Uncompared(test, f"it has a baseline, but {what}", blocks=False)
        for test, what in sorted(found.items())
    )


def _tests_under(node_id: str, store: BaselineStore) -> set[str]:
    """A whole module or class may be skipped as it is collected."""
    if store.entries_of(node_id):
        return {node_id}
    module = node_id.partition("::")[0]
    stored = {f"{module}::{key.test}" for key in store.entries_beside(node_id)}
    return {test for test in stored if test.startswith(f"{node_id}::")}


def _in_subtests(outcomes: Outcomes, tests: Sequence[TestRecord]) -> Iterator[tuple[str, str]]:
    """A subtest that was skipped when the test was recorded leaves nothing out."""
    reasons = outcomes.skipped_subtests()
    for test in (test for test in tests if test.id in reasons):
        for name, what in work_left_out(test.instances, test.baselines):
            skipped = _with_reason("a subtest was skipped", reasons[test.id])
            yield test.id, f"{name} {what}, as {skipped}"


def _with_reason(what: str, reason: str | None) -> str:
    return f"{what}: {reason}" if reason else what
