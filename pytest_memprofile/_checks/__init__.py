"""Checks are pure functions from a profile and its baseline to a finding."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from pytest_memprofile._checks.against_baseline import fragmentation, kv_floor, load_peak, peak
from pytest_memprofile._checks.at_limits import kv_leak, step_peak, worst_request
from pytest_memprofile._checks.budget import fraction, neighbour, profile_covers_run
from pytest_memprofile._checks.case import NOT_YET_RECORDED, Case, Finding, not_measured
from pytest_memprofile._checks.causes import symptoms
from pytest_memprofile._checks.host import host
from pytest_memprofile._checks.known_faults import excused, gone
from pytest_memprofile._checks.layer_growth import layer_growth
from pytest_memprofile._checks.limits import tolerance
from pytest_memprofile._checks.request_leak import request_leak
from pytest_memprofile._checks.room import headroom, out_of_memory
from pytest_memprofile._checks.undercharge import undercharge
from pytest_memprofile._checks.unreleased import sleep, stray_device, teardown
from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.figures import Figures, figures_of
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.rates import own_series
from pytest_memprofile._data.report import Verdict

# Causes come before their symptoms, since failures are shown in this order.
CHECKS: dict[str, Callable[[Case], Finding]] = {
    check.__name__: check
    for check in (
        layer_growth,
        out_of_memory,
        neighbour,
        undercharge,
        profile_covers_run,
        request_leak,
        kv_leak,
        fraction,
        peak,
        step_peak,
        worst_request,
        kv_floor,
        load_peak,
        fragmentation,
        headroom,
        host,
        teardown,
        sleep,
        stray_device,
    )
}
_OF_ANY_OWNER = ("out_of_memory", "peak", "teardown")
OF_WORKLOAD = ("step_peak", "worst_request", "kv_leak", "request_leak", "host")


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
        for check, finding, cause in _findings(profile, baseline, policy, recording):
            found = [_verdict(profile, check, f, cause) for f in (finding, *finding.hidden)]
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


def _verdict(profile: Profile, check: str, finding: Finding, cause: str | None) -> Verdict:
    return Verdict(
        check=check,
        instance=profile.name,
        rank=profile.rank,
        status=finding.status,
        message=finding.message,
        measured_bytes=finding.measured,
        allowed_bytes=finding.allowed,
        needs_baseline=finding.needs_baseline,
        changes=finding.changes,
        gained_bytes=finding.gained,
        caused_by=cause,
        left=profile.teardown.places if check == "teardown" and profile.teardown else None,
        faults=(finding.fault,) if finding.fault and finding.status == "fail" else (),
    )


def _worst_and_known(verdicts: Sequence[Verdict]) -> Iterator[Verdict]:
    """Of one check, worst first. The worst stands for the other failures too."""
    if rest := [verdict for verdict in verdicts if verdict.status != "known"]:
        yield replace(rest[0], faults=tuple(f for verdict in rest for f in verdict.faults))
    yield from (verdict for verdict in verdicts if verdict.status == "known")


def _findings(
    profile: Profile, baseline: Figures | None, policy: Policy, recording: bool
) -> Iterator[tuple[str, Finding, str | None]]:
    for error in profile.errors:
        yield "measurement", Finding("error", error), None
    if profile.errors and not profile.phases:
        return  # its figures are zeros that nobody measured
    if baseline and baseline.not_yet_recorded and not recording:
        lacking = ", ".join(baseline.not_yet_recorded)
        yield "baseline", not_measured(f"{lacking}: {NOT_YET_RECORDED.message}"), None
    figures = figures_of(profile)
    stored = figures if recording else baseline
    findings: dict[str, Finding] = {}
    asked_for_baseline = False
    for name, check in CHECKS.items():
        if not (profile.is_instance or name in _OF_ANY_OWNER):
            continue
        if name in policy.disabled:
            findings[name] = not_measured("turned off")
            continue
        finding = check(Case(profile, figures, stored, policy, tolerance(name, profile, policy)))
        if finding.baseline_missing:
            if asked_for_baseline:  # once says it all
                finding = not_measured("there is no baseline")
            elif _only_warns(profile, policy):
                finding = replace(finding, status="warn")
            asked_for_baseline = True
        if _only_warns(profile, policy):
            hidden = (each for each in finding.hidden if not each.baseline_missing)
            finding = replace(finding, hidden=tuple(hidden))
        findings[name] = finding
    causes = symptoms(findings, figures, stored)
    yield from ((name, finding, causes.get(name)) for name, finding in findings.items())


def _only_warns(profile: Profile, policy: Policy) -> bool:
    if policy.missing_baseline == "auto":
        return profile.observed and not policy.marked
    return policy.missing_baseline == "warn"
