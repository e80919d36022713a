"""`memprofile diff`: gate one run against another, with no stored baseline."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import replace

from pytest_memprofile._checks import judge
from pytest_memprofile._checks.unmeasured import with_unmeasured
from pytest_memprofile._cli.across_devices import error_table
from pytest_memprofile._cli.inputs import read_all
from pytest_memprofile._cli.outputs import add_output_options, show
from pytest_memprofile._data.figures import Figures, figures_of
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.report import Report, TestRecord, Verdict
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._reports.digest import Digest
from pytest_memprofile._stored_files import within_memory

# By test id, device and instance.
_Measured = dict[tuple[str, str, str], tuple[TestRecord, Profile]]


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "diff",
        help="judge one run's report against another's figures",
        description="Judge HEAD again, with BASE's figures as its baselines. Exits with 1 if a "
        "check fails, if a measured test failed in HEAD, or if nothing could be compared.",
    )
    parser.add_argument("base", metavar="BASE", help="the JSON report to compare with, or a folder")
    parser.add_argument("head", metavar="HEAD", help="the JSON report to judge, or a folder")
    parser.add_argument(
        "--across-devices",
        action="store_true",
        help="BASE ran on a virtual device and HEAD on hardware: print how far apart they are",
    )
    add_output_options(parser)
    parser.set_defaults(run=run)


@within_memory("working on the reports")
def run(args: argparse.Namespace) -> int:
    if args.across_devices:
        if args.json or args.html or args.markdown:
            raise MemprofileError("--across-devices writes no report; redirect what it prints")
        print(*error_table(read_all([args.base]), read_all([args.head])), sep="\n")
        return 0
    result = compare(read_all([args.base]), read_all([args.head], output=args.json))
    show(result, args)
    return 1 if Digest(result).failed else 0


def compare(base: Report, head: Report) -> Report:
    before, after = _whole_measurements(base), _whole_measurements(head)
    tests = [_judge_again(record, before) for record in head.tests]
    measured_before = {test_id for test_id, _, _ in before}
    problems = [
        *head.problems,
        *(
            f"{record.id} failed in HEAD, so its figures cannot be trusted"
            for record in tests
            if _broke(record) and (record.instances or record.id in measured_before)
        ),
    ]
    if not before.keys() & after.keys():
        problems.append(
            "nothing could be compared: no test has the same instance on the same device in "
            f"BASE ({_devices(before)}) and HEAD ({_devices(after)})"
        )
    return Report(problems=tuple(problems), tests=(*tests, *_gone(before, head)))


def _broke(record: TestRecord) -> bool:
    return record.outcome == "error" or (record.outcome == "failed" and not record.body_passed)


def _whole_measurements(report: Report) -> _Measured:
    """A run that only failed the gate counts: the pull request may be what mends it."""
    return {
        (record.id, profile.device, profile.key): (record, profile)
        for record in report.tests
        if record.body_passed and record.outcome != "skipped"
        for profile in record.instances
        if not profile.errors and not profile.raised
    }


def _judge_again(record: TestRecord, base: _Measured) -> TestRecord:
    if record.outcome == "skipped":
        return record
    baselines: dict[str, Figures] = {
        profile.key: figures_of(base[key][1])
        for profile in record.instances
        if (key := (record.id, profile.device, profile.key)) in base
    }
    # A new test has nothing in BASE, and its author can do nothing about that.
    judged = judge(record.instances, baselines, replace(record.policy, missing_baseline="warn"))
    if record.body_passed:
        judged = tuple(with_unmeasured(judged, record.instances, baselines, record.policy))
    # HEAD's warning filters dropped the warnings that it lacks, or made them failures.
    unfiltered = {(v.check, v.instance_key) for v in record.verdicts if not v.fails}
    judged = tuple(
        v
        for v in judged
        if v.status != "warn" or v.needs_baseline or (v.check, v.instance_key) in unfiltered
    )
    failing = {(verdict.check, verdict.instance_key) for verdict in judged if verdict.fails}
    verdicts = (
        *(replace(verdict, needs_baseline=False) for verdict in judged),
        # The run may have seen more than its profiles hold, such as a late teardown.
        *(
            verdict
            for verdict in record.verdicts
            if verdict.fails
            and not verdict.needs_baseline
            and (verdict.check, verdict.instance_key) not in failing
        ),
    )
    outcome = record.outcome
    if record.body_passed and outcome in ("passed", "failed"):
        outcome = "failed" if any(verdict.fails for verdict in verdicts) else "passed"
    return replace(record, outcome=outcome, verdicts=verdicts, baselines=baselines)


def _gone(base: _Measured, head: Report) -> Iterator[TestRecord]:
    present = {(test.id, p.device, p.key) for test in head.tests for p in test.instances}
    for key, (record, profile) in base.items():
        if key not in present:
            verdict = Verdict(
                check="diff",
                instance=profile.name,
                rank=profile.rank,
                status="warn",
                message=f"was measured on {profile.device} in BASE, but not in HEAD",
            )
            yield TestRecord(id=record.id, outcome="skipped", verdicts=(verdict,))


def _devices(measured: _Measured) -> str:
    return ", ".join(sorted({device for _, device, _ in measured})) or "nothing measured"
