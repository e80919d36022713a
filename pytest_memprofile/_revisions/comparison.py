"""Judges one run against another: what the base already has is not the change's fault."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.figures import SHARED, Figures, figures_of
from pytest_memprofile._data.first_use import as_held
from pytest_memprofile._data.places import Sizes
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Profile, Teardown
from pytest_memprofile._data.report import (
    MISSING_OPERATOR,
    NO_SUCH_TEST,
    NOT_SIMULATED,
    Report,
    TestRecord,
    Uncompared,
    Verdict,
    late_verdicts,
)
from pytest_memprofile._revisions.renames import (
    former_instances,
    former_tests,
    with_new_stack_paths,
)
from pytest_memprofile._verdicts import judge
from pytest_memprofile._verdicts.known_faults import accepted, excused
from pytest_memprofile._verdicts.unfinished import OUT_OF_MEMORY, refused_before_skip, stopped_early
from pytest_memprofile._verdicts.unmeasured import vanished_instance, with_unmeasured

_IN_BASE = "the base has it too"


def compare(
    base: Report, head: Report, *, same_tests: bool, old_files: Mapping[str, str] | None = None
) -> Report:
    """`same_tests` says that both were asked for the same tests, so one that HEAD lacks is gone."""
    measured = _measured(base)
    ids = {record.id for record in head.tests}
    gone = [record for record in measured.values() if record.id not in ids]
    earlier = {r.id: r for r in base.tests if r.reason != NO_SUCH_TEST} | measured
    new = [record for record in head.tests if record.instances and record.id not in earlier]
    former = former_tests(gone, new, old_files or {})
    earlier |= former
    faults = _BaseFaults(list(measured.values()))

    tests: list[TestRecord] = []
    uncompared: list[Uncompared] = []
    notes = [f"{test} was {old.id} in the base" for test, old in former.items()]
    left_out = [t for t in head.left_out if t in earlier and earlier[t] in head.tests]
    for record in head.tests:
        if record.id in left_out:
            continue
        before = _skipped_too(record, base) or earlier.get(record.id)
        before = before or _broken_module(record, base)
        trusted = before if before and before.instances and has_run(before) else None
        if trusted and has_run(record):
            trusted, renamed = _with_new_names(trusted, record)
            notes += renamed
        judged = _judged(record, trusted, faults)
        if obstacle := _obstacle(judged, before):
            uncompared.append(obstacle)
            judged = replace(judged, verdicts=(), baselines={})
        tests.append(
            replace(judged, former_id=former[record.id].id) if record.id in former else judged
        )
    for record in gone:
        if record not in former.values():
            uncompared.append(_vanished(record, head, blocks=same_tests))
    if not measured.keys() & left_out and not any(record.baselines for record in tests):
        reason = (
            "no test measured the same instance on the same device in the base "
            f"({_devices(base)}) and in the head ({_devices(head)})"
        )
        if same_tests and not head.tests:
            reason = "pytest's arguments select no test"
        is_explained = any(each.blocks for each in uncompared)
        if not is_explained and not any(v.fails for record in tests for v in record.verdicts):
            uncompared.append(Uncompared("", reason))
    uncompared += (Uncompared("", problem) for problem in head.problems)
    uncompared += (Uncompared("", f"in the base, {p}", blocks=False) for p in base.problems)
    return Report(
        tests=tuple(tests),
        uncompared=tuple(uncompared),
        left_out=tuple(left_out),
        notes=tuple(dict.fromkeys((*notes, *head.notes))),
    )


def has_run(record: TestRecord) -> bool:
    """To its end, with every figure measured. It may have failed the gate."""
    is_whole = not any(profile.errors or profile.raised for profile in record.instances)
    ended = record.body_passed and record.outcome not in ("skipped", "error")
    return ended and is_whole and not _measuring_errors(record)


def why_not_simulated(record: TestRecord) -> str | None:
    """What the virtual device refused, whether the test then failed or was skipped."""
    refusals = (verdict.headline for verdict in _measuring_errors(record) if not verdict.instance)
    _, skipped, reason = (record.reason or "").partition(f"{NOT_SIMULATED}: ")
    return reason if skipped else next(refusals, None)


class _BaseFaults:
    def __init__(self, records: Sequence[TestRecord]) -> None:
        self._records = records
        self._all = [
            fault
            for record in records
            for profile in record.instances
            for fault in _faults_of(profile, record.policy)
        ]

    def shared_with(self, profile: Profile, policy: Policy) -> list[Fault]:
        """A shared instance's start-up is judged with whichever of its tests ran first."""
        identity = profile.context.get(SHARED)
        return [
            fault
            for record in self._records
            for other in record.instances
            if identity and (other.context.get(SHARED), other.rank) == (identity, profile.rank)
            for fault in _faults_of(other, policy)
            if not fault.is_of_one_test
        ]

    def at_close(self, test: str, verdict: Verdict, own: TestRecord | None) -> list[Fault]:
        """Its teardown is judged with whichever ran last."""
        module = test.partition("::")[0]
        beside = (record for record in self._records if record.id.partition("::")[0] == module)
        return [
            replace(fault, places={}, reason=_IN_BASE)
            for record in (*beside, *filter(None, [own]))
            for each in late_verdicts(record)
            if each.instance_key == verdict.instance_key and each.status != "pass"
            for fault in each.faults
        ]

    def left_at_close(self, test: str, verdict: Verdict) -> Sizes | None:
        module = test.partition("::")[0]
        beside = (record for record in self._records if record.id.partition("::")[0] == module)
        late = (each for record in beside for each in late_verdicts(record))
        which = verdict.shared or verdict.instance, verdict.rank
        return next((v.left for v in late if (v.shared or v.instance, v.rank) == which), None)

    def leaving_memory(self, device: str) -> Iterator[Figures]:
        for record in self._records:
            own = (p for p in record.instances if p.device == device and p.teardown)
            yield from (figures_of(p) for p in own if p.teardown and p.teardown.places)
            yield from (Figures(left=each.left) for each in late_verdicts(record) if each.left)

    def has_like(self, fault: Fault) -> bool:
        """For a new test, which has no size to be held to: the same check, at the same line."""
        return any(
            other.check == fault.check and _largest_place(fault) in other.places
            for other in self._all
        )


def _measured(report: Report) -> dict[str, TestRecord]:
    """Of a test that ran on several devices, one record has the instances of them all."""
    records: dict[str, TestRecord] = {}
    for record in report.tests:
        if record.instances and has_run(record):
            earlier = records[record.id].instances if record.id in records else ()
            records[record.id] = replace(record, instances=(*earlier, *record.instances))
    return records


def _faults_of(profile: Profile, policy: Policy) -> Iterator[Fault]:
    for verdict in judge([profile], {}, policy, recording=True):
        yield from (replace(fault, reason=_IN_BASE) for fault in verdict.faults)


def _with_new_names(before: TestRecord, record: TestRecord) -> tuple[TestRecord, list[str]]:
    names = {old: new for new, old in former_instances(before.instances, record.instances).items()}
    now = {profile.key: profile for profile in record.instances}
    instances = (replace(p, name=names.get(p.name, p.name)) for p in before.instances)
    renamed = replace(
        before,
        instances=tuple(with_new_stack_paths(p, now.get(p.key, p)) for p in instances),
        verdicts=tuple(
            replace(v, instance=names.get(v.instance, v.instance)) for v in before.verdicts
        ),
    )
    return renamed, [f"{new} in {record.id} was {old} in the base" for old, new in names.items()]


def _judged(record: TestRecord, before: TestRecord | None, faults: _BaseFaults) -> TestRecord:
    if record.outcome in ("skipped", "xfailed") and before:
        fitted_on = {profile.device for profile in before.instances}
        if refused := refused_before_skip(record):
            is_same = any(profile.device in fitted_on for profile in record.instances)
            return replace(record, verdicts=tuple(refused) if is_same else ())
    if record.outcome == "skipped":
        return replace(record, verdicts=())
    # A new test has nothing in the base, and its author can do nothing about that.
    policy = replace(record.policy, missing_baseline="warn")
    devices = {profile.device for profile in record.instances}
    expected = {
        profile.key: _as_baseline(profile, policy)
        for profile in (before.instances if before else ())
        if profile.device in devices or not devices
    }
    baselines = as_held(expected, record.instances, faults.leaving_memory)
    shared = {p.key: _sizes_only(faults.shared_with(p, policy)) for p in record.instances}
    found = list(judge(record.instances, baselines, policy, also_known=shared))
    if has_run(record):
        found = with_unmeasured(found, record.instances, baselines, policy)
        for profile in before.instances if before else ():
            if profile.key in expected.keys() - baselines.keys() and profile.engine != "test":
                found.append(_no_longer_started(profile))
        vanished = expected.keys() - baselines.keys()
        found += stopped_early(record.stopped_by, record.instances, baselines, vanished)
    elif before:
        found += _out_of_memory(record)
    # The head's warning filters dropped the warnings that it lacks, or made them failures.
    unfiltered = {(v.check, v.instance_key) for v in record.verdicts if not v.fails}
    found = [
        v
        for v in found
        if v.status != "warn" or v.needs_baseline or (v.check, v.instance_key) in unfiltered
    ]
    found += _beyond_profiles(record, found, before, faults)
    found += _more_left_at_close(record, faults)
    verdicts = tuple(
        replace(
            verdict if verdict.instance_key in baselines else _if_old(verdict, faults),
            needs_baseline=False,
        )
        for verdict in found
    )
    outcome = record.outcome
    if record.body_passed and outcome in ("passed", "failed"):
        outcome = "failed" if any(verdict.fails for verdict in verdicts) else "passed"
    return replace(record, outcome=outcome, verdicts=verdicts, baselines=baselines)


def _as_baseline(profile: Profile, policy: Policy) -> Figures:
    return replace(figures_of(profile), known_faults=_sizes_only(list(_faults_of(profile, policy))))


def _sizes_only(faults: Sequence[Fault]) -> tuple[Fault, ...]:
    """A change may move a fault to another line. It is to blame only if the fault grows."""
    return tuple(replace(fault, places={}) for fault in faults)


def _beyond_profiles(
    record: TestRecord, found: Sequence[Verdict], before: TestRecord | None, faults: _BaseFaults
) -> Iterator[Verdict]:
    """The run may have seen more than its profiles hold, such as a late teardown."""
    judged = {(v.check, v.instance_key) for v in found if v.fails or v.status == "known"}
    failed_before = (
        {(v.check, v.instance_key): v for v in before.verdicts if v.fails} if before else {}
    )
    for verdict in record.verdicts:
        key = verdict.check, verdict.instance_key
        if not verdict.fails or verdict.needs_baseline or key in judged:
            continue
        old = failed_before.get(key)
        # A warning that a filter made a failure has no fault, and nor has a report before format 3.
        if old and not old.faults and verdict.status == "fail" and _is_no_worse(verdict, old):
            yield replace(verdict, status="known")
        else:
            yield excused(verdict, faults.at_close(record.id, verdict, before))


def _more_left_at_close(record: TestRecord, faults: _BaseFaults) -> Iterator[Verdict]:
    """Of a shared instance, which closed after the test. Only the verdict has what it left."""
    for late in late_verdicts(record) if record.instances else ():
        if late.left and (before := faults.left_at_close(record.id, late)) is not None:
            like = next((p for p in record.instances if p.key == late.instance_key), None)
            closed = replace(
                like or record.instances[0],
                name=late.instance,
                rank=late.rank,
                teardown=Teardown(0, places=late.left),
            )
            held = as_held({closed.key: Figures(left=before)}, [closed], faults.leaving_memory)
            found = judge([closed], held, record.policy)
            yield from (v for v in found if v.check == "teardown" and v.fails)


def _is_no_worse(verdict: Verdict, before: Verdict) -> bool:
    return (verdict.measured_bytes or 0) <= (before.measured_bytes or 0)


def _if_old(verdict: Verdict, faults: _BaseFaults) -> Verdict:
    is_old = verdict.faults and all(map(faults.has_like, verdict.faults))
    return (
        accepted(verdict, "other tests of the base have it, at the same line")
        if is_old
        else verdict
    )


def _largest_place(fault: Fault) -> str | None:
    return max(fault.places, key=fault.places.__getitem__, default=None)


def _no_longer_started(profile: Profile) -> Verdict:
    text = (
        f"the base measured {profile.key} in this test, and the head did not start or use it, "
        "or took the test out of the gate"
    )
    return replace(vanished_instance(profile.key, profile.device), message=text)


def _out_of_memory(record: TestRecord) -> list[Verdict]:
    errors = [(p.name, p.rank, p.raised or p.died or "") for p in record.instances]
    for name, rank, error in (*errors, ("", 0, record.reason or "")):
        if OUT_OF_MEMORY.search(error):
            text = f"it ran out of memory, which the base did not: {error}"
            return [Verdict(check="peak", instance=name, rank=rank, status="fail", message=text)]
    return []


def _obstacle(head: TestRecord, base: TestRecord | None) -> Uncompared | None:
    """What keeps the test from a verdict. It blocks unless the base could not run it either."""
    was_measured = bool(base and base.instances and has_run(base))
    refusals = [why_not_simulated(record) if record else None for record in (head, base)]
    for refusal, side in zip(refusals, ("head", "base"), strict=True):
        if refusal and MISSING_OPERATOR in refusal:
            return Uncompared(head.id, f"in the {side}, {refusal}")
    fails = any(verdict.status == "fail" for verdict in head.verdicts)
    if has_run(head):
        if base and not has_run(base) and head.instances:
            shown = "; the head has faults that may or may not be new" if fails else ""
            if fails or base.outcome != "skipped":
                return Uncompared(head.id, f"in the base, {_what_happened(base)}{shown}", fails)
        return None
    if fails and was_measured and not refusals[0]:
        return None  # its memory is the likely cause
    is_missing = head.reason == NO_SUCH_TEST
    may_start_one = head.outcome in ("failed", "error") and not (base and has_run(base))
    if not (was_measured or head.instances or refusals[0] or is_missing or may_start_one):
        return None  # it has nothing to do with memory
    is_new = base is None and head.outcome in ("failed", "error") and not refusals[0]
    reason = f"in the head, {_what_happened(head)}"
    if base and not has_run(base) and not is_missing:
        reason = f"{reason}; it did not run in the base either"
    return Uncompared(head.id, reason, blocks=was_measured or is_new or is_missing)


def _vanished(record: TestRecord, head: Report, *, blocks: bool) -> Uncompared:
    if module := _broken_module(record, head):
        return Uncompared(
            record.id, f"in the head, its module did not load: {module.reason}", blocks
        )
    if skipped := next((each for each in head.uncompared if each.test == record.id), None):
        return Uncompared(record.id, f"in the head, {skipped.reason}", blocks)
    remedy = "; if it was removed on purpose, --deselect it" if blocks else ""
    return Uncompared(
        record.id, f"the base measured it, and the head has no such test{remedy}", blocks
    )


def _skipped_too(record: TestRecord, base: Report) -> TestRecord | None:
    """A test may fit one device of a report, and skip another on both sides."""

    def terms(each: TestRecord) -> tuple[object, ...]:
        return each.id, each.outcome, {profile.device for profile in each.instances}

    alike = (each for each in base.tests if terms(each) == terms(record))
    return next(alike, None) if record.outcome == "skipped" else None


def _broken_module(record: TestRecord, report: Report) -> TestRecord | None:
    modules = (each for each in report.tests if record.id.startswith(f"{each.id}::"))
    return next((each for each in modules if each.reason != NO_SUCH_TEST), None)


def _what_happened(record: TestRecord) -> str:
    if refusal := why_not_simulated(record):
        return refusal
    errors = (
        *(verdict.headline for verdict in _measuring_errors(record)),
        *(error for p in record.instances for error in (*p.errors, p.raised, p.died)),
    )
    cause = record.reason or next(filter(None, errors), None)
    ended = "it was skipped" if record.outcome == "skipped" else "it failed"
    return f"{ended}: {cause}" if cause else ended


def _measuring_errors(record: TestRecord) -> list[Verdict]:
    return [verdict for verdict in record.verdicts if verdict.check == "measurement"]


def _devices(report: Report) -> str:
    profiles = (profile for record in _measured(report).values() for profile in record.instances)
    return ", ".join(sorted({profile.device for profile in profiles})) or "nothing measured"
