"""Checks are pure functions from a profile and its baseline to a finding."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from pytest_memprofile._checks.against_baseline import fragmentation, kv_floor, load_peak, peak
from pytest_memprofile._checks.budget import fraction, neighbour, profile_covers_run
from pytest_memprofile._checks.case import Case, Finding, not_measured
from pytest_memprofile._checks.causes import symptoms
from pytest_memprofile._checks.layer_growth import layer_growth
from pytest_memprofile._checks.limits import tolerance
from pytest_memprofile._checks.request_leak import request_leak
from pytest_memprofile._checks.unreleased import sleep, stray_device, teardown
from pytest_memprofile._data.figures import Figures, figures_of
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.report import Verdict

# Causes come before their symptoms, since failures are shown in this order.
CHECKS: dict[str, Callable[[Case], Finding]] = {
    check.__name__: check
    for check in (
        layer_growth,
        neighbour,
        profile_covers_run,
        request_leak,
        fraction,
        peak,
        kv_floor,
        load_peak,
        fragmentation,
        teardown,
        sleep,
        stray_device,
    )
}


def judge(
    profiles: Iterable[Profile],
    baselines: Mapping[str, Figures],
    policy: Policy,
    *,
    recording: bool = False,
) -> tuple[Verdict, ...]:
    """Every check's verdict on every profile. When recording, no baseline can fail one."""
    return tuple(
        Verdict(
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
        )
        for profile in profiles
        for check, finding, cause in _findings(
            profile, baselines.get(profile.key), policy, recording
        )
    )


def _findings(
    profile: Profile, baseline: Figures | None, policy: Policy, recording: bool
) -> Iterator[tuple[str, Finding, str | None]]:
    for error in profile.errors:
        yield "measurement", Finding("error", error), None
    if profile.errors and not profile.phases:
        return  # its figures are zeros that nobody measured
    figures = figures_of(profile)
    stored = figures if recording else baseline
    findings: dict[str, Finding] = {}
    asked_for_baseline = False
    for name, check in CHECKS.items():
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
        findings[name] = finding
    causes = symptoms(findings, figures, stored)
    yield from ((name, finding, causes.get(name)) for name, finding in findings.items())


def _only_warns(profile: Profile, policy: Policy) -> bool:
    if policy.missing_baseline == "auto":
        return profile.observed and not policy.marked
    return policy.missing_baseline == "warn"
