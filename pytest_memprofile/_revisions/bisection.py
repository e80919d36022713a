"""Finds the first commit that has a regression, stepping over commits that cannot tell."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from pytest_memprofile._data.report import Report
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._reports.digest import Digest, plural
from pytest_memprofile._revisions.comparison import has_run
from pytest_memprofile._revisions.git import Revision
from pytest_memprofile._revisions.pairs import judge_pair
from pytest_memprofile._revisions.runner import Runner
from pytest_memprofile._revisions.venvs import Say


@dataclass(frozen=True)
class Culprit:
    candidates: list[Revision]  # more than one, if those before the last could not run
    report: Report  # of the last of them, against the good commit


def bisect(
    runner: Runner, good: Revision, bad: Revision, checks: Collection[str], say: Say
) -> Culprit:
    line = runner.repository.line_between(good, bad)
    if not line or not runner.repository.is_ancestor(good, bad):
        raise MemprofileError(f"{good} does not come before {bad}; name the good commit first")
    say(f"good: {good} {good.subject}")
    base = good, runner.measure(good, newest=bad)

    if not any(record.instances and has_run(record) for record in base[1].report.tests):
        failed = (
            f"{record.id}: {record.reason}" for record in base[1].report.tests if record.reason
        )
        cause = base[1].problem or next(failed, "no test started an instance")
        raise MemprofileError(
            f"nothing was measured in {good}; name another good commit\n  {cause}"
        )

    def judged(revision: Revision) -> Report:
        return judge_pair(
            runner, base, (revision, runner.measure(revision, newest=bad, since=base))
        )

    say(f"bad: {bad} {bad.subject}")
    report = judged(bad)
    if not (wanted := _failures(report, checks)):
        why = [f"\n  {each.test} {each.reason}" for each in report.uncompared if each.blocks]
        new = (record.id for record in report.tests if record.instances and not record.baselines)
        why += (
            f"\n  {test} was not measured in {good}; start from a commit that has it"
            for test in new
        )
        raise MemprofileError(
            f"{bad} shows no regression against {good}, so there is none to find{''.join(why)}"
        )
    say(f"looking for {', '.join(sorted({check for _, check in wanted}))}")
    tests = {test for test, _ in wanted}
    low, high, skipped = -1, len(line) - 1, set[int]()
    while (middle := next((i for i in _outwards(low, high) if i not in skipped), None)) is not None:
        left = high - low - 1
        steps = plural(left.bit_length(), "step")
        say(f"{plural(left, 'commit')} left, about {steps}: {line[middle]} {line[middle].subject}")
        found = judged(line[middle])
        named = {"", *tests, *(record.id for record in found.tests if record.former_id in tests)}
        obstacles = [each for each in found.uncompared if each.test in named and each.blocks]
        if _failures(found, checks) & wanted:
            high, report = middle, found
            say("  bad")
        elif obstacles:
            skipped.add(middle)
            say(f"  stepped over: {obstacles[0].reason.splitlines()[0]}")
        else:
            low = middle
            say("  good")
    return Culprit(line[low + 1 : high + 1], report)


def _failures(report: Report, checks: Collection[str]) -> set[tuple[str, str]]:
    """By each test's id in the good commit, which a rename leaves as it is."""
    failed = (finding for finding in Digest(report).findings if finding.fails)
    return {
        (f.record.former_id or f.record.id, f.verdict.check)
        for f in failed
        if not checks or f.verdict.check in checks
    }


def _outwards(low: int, high: int) -> Iterator[int]:
    """The positions between, from the middle on. Neighbours of a broken commit often are too."""
    middle, step = (low + high) // 2, 0
    between = range(low + 1, high)
    while step <= len(between):
        yield from (i for i in (middle + step, middle - step) if i in between)
        step = 2 * step + 1
    yield from between
