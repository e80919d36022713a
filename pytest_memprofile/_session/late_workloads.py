"""Judges the workload of an engine that outlives a test, and gives the result back to its tests.

The workload comes after the engine's last request, by when those tests have been reported.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_memprofile._checks import OF_WORKLOAD
from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.figures import Figures
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import SERVING, Profile, Workload
from pytest_memprofile._data.report import TestRecord, Verdict
from pytest_memprofile._data.steps import EVERY_LIMIT
from pytest_memprofile._verdicts import judge

_ENDED_FIRST = {EVERY_LIMIT: "the engine ended, or was dropped, before the gate could act"}


@dataclass(frozen=True)
class Terms:
    """What the first test that used the engine would have held its workload to."""

    test_id: str
    ranks: Sequence[Profile]
    baselines: Mapping[str, Figures]
    also_known: Mapping[str, Sequence[Fault]]
    policy: Policy
    recording: bool


@dataclass(frozen=True)
class LateWorkload:
    test_id: str
    pid: int
    workload: Workload
    verdicts: tuple[Verdict, ...]


def as_ended(profile: Profile) -> Profile:
    """Of an engine that will serve nothing more."""
    workload = profile.workload
    if workload is None or workload.state != "due":
        return profile
    ended = replace(workload, state="run", left_out=_ENDED_FIRST)
    return replace(profile, workload=None if profile.raised or profile.died else ended)


def as_due(profile: Profile) -> Profile:
    due = profile.workload and Workload(engine_id=profile.workload.engine_id)
    return replace(profile, workload=due)


def judged(terms: Terms, ended: Sequence[Profile]) -> Iterator[LateWorkload]:
    workloads = {profile.pid: as_ended(profile).workload for profile in ended}
    for rank in terms.ranks:
        if (workload := workloads.get(rank.pid)) is None:
            continue
        start_up = tuple(phase for phase in rank.phases if phase.name not in SERVING)
        profile = replace(rank, workload=workload, phases=start_up, requests=None, first_test=True)
        found = judge(
            [replace(profile, host={})],
            terms.baselines,
            terms.policy,
            recording=terms.recording,
            also_known=terms.also_known,
        )
        verdicts = tuple(
            verdict
            for verdict in found
            if verdict.check in OF_WORKLOAD
            if not any(fault.is_of_one_test for fault in verdict.faults)
        )
        yield LateWorkload(terms.test_id, rank.pid, workload, verdicts)


def with_workloads(record: TestRecord, late: Sequence[LateWorkload]) -> TestRecord:
    """Every test of an engine has its figures, as it has those of start-up."""
    by_process = {(each.workload.engine_id, each.pid): each.workload for each in late}
    instances = tuple(
        replace(p, workload=by_process.get((p.workload.engine_id, p.pid), p.workload))
        if p.workload
        else p
        for p in record.instances
    )
    answered = {
        now.key
        for now, before in zip(instances, record.instances, strict=True)
        if now.workload is not before.workload
    }
    own = [verdict for each in late if each.test_id == record.id for verdict in each.verdicts]
    kept = [
        verdict
        for verdict in record.verdicts
        if verdict.status != "not_measured"
        or not (verdict.check in OF_WORKLOAD and verdict.instance_key in answered)
    ]
    judged_early = {(verdict.check, verdict.instance_key) for verdict in kept}
    own = [v for v in own if v.fails or v.faults or (v.check, v.instance_key) not in judged_early]
    return replace(record, instances=instances, verdicts=(*kept, *own))
