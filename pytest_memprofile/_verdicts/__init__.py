"""Makes the verdicts that a record stores: the checks' findings, in the reports' words."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from pytest_memprofile._checks import Result, examine
from pytest_memprofile._checks.case import Finding
from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.figures import Figures
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.rates import own_series
from pytest_memprofile._data.report import Verdict
from pytest_memprofile._reports.wording import describe, message
from pytest_memprofile._verdicts.known_faults import excused, gone


def judge(
    profiles: Iterable[Profile],
    baselines: Mapping[str, Figures],
    policy: Policy,
    *,
    recording: bool = False,
    also_known: Mapping[str, Sequence[Fault]] | None = None,
) -> tuple[Verdict, ...]:
    """Every check's verdict on every profile. When recording, no baseline can fail one.

    `also_known` has faults of the same instance that other tests' baselines hold.
    """
    verdicts: list[Verdict] = []
    for profile in profiles:
        baseline = baselines.get(profile.key)
        own = baseline.known_faults if baseline else ()
        known = (*own, *(also_known or {}).get(profile.key, ()))
        for result in examine(profile, baseline, policy, recording=recording):
            check, finding = result.check, result.finding
            found = [_verdict(result, each) for each in (finding, *finding.hidden)]
            verdicts += _worst_and_known([excused(verdict, known) for verdict in found])
            # A shared instance's start-up is looked into with one test only.
            is_whole = profile.first_test or check in ("request_leak", "sleep", "teardown")
            if is_whole and finding.status != "not_measured" and not profile.raised:
                present = {fault.identity for verdict in found for fault in verdict.faults}
                mended = (f for f in own if f.check == check and f.identity not in present)
                mended = (f for f in mended if _was_looked_for(f, profile))
                verdicts += (gone(fault, profile.name, profile.rank) for fault in mended)
    return tuple(verdicts)


def _was_looked_for(fault: Fault, profile: Profile) -> bool:
    if fault.check != "request_leak":
        return True
    if fault.is_of_one_test:
        return any(own_series(profile))
    return bool(profile.first_test and profile.workload and profile.workload.requests)


def _verdict(result: Result, finding: Finding) -> Verdict:
    profile, check = result.case.profile, result.check
    return Verdict(
        check=check,
        instance=profile.name,
        rank=profile.rank,
        status=finding.status,
        message=message(*describe(finding, result.case)),
        measured_bytes=finding.measured,
        allowed_bytes=finding.allowed,
        needs_baseline=finding.needs_baseline,
        changes=finding.changes,
        gained_bytes=finding.gained,
        caused_by=result.caused_by,
        line=finding.line,
        left=profile.teardown.places if check == "teardown" and profile.teardown else None,
        faults=(finding.fault,) if finding.fault and finding.status == "fail" else (),
    )


def _worst_and_known(verdicts: Sequence[Verdict]) -> Iterator[Verdict]:
    """Of one check, worst first. The worst stands for the other failures too."""
    if rest := [verdict for verdict in verdicts if verdict.status != "known"]:
        yield replace(rest[0], faults=tuple(f for verdict in rest for f in verdict.faults))
    yield from (verdict for verdict in verdicts if verdict.status == "known")
