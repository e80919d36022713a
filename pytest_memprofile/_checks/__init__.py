"""Checks are pure functions from a profile and its baseline to a finding. They make no sentence."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from pytest_memprofile._checks.against_baseline import fragmentation, kv_floor, load_peak, peak
from pytest_memprofile._checks.at_limits import kv_leak, step_peak, worst_request
from pytest_memprofile._checks.budget import fraction, neighbour, profile_covers_run
from pytest_memprofile._checks.case import Case, Finding, Why, not_measured
from pytest_memprofile._checks.causes import symptoms
from pytest_memprofile._checks.host import host
from pytest_memprofile._checks.layer_growth import layer_growth
from pytest_memprofile._checks.limits import tolerance
from pytest_memprofile._checks.request_leak import request_leak
from pytest_memprofile._checks.room import headroom, out_of_memory
from pytest_memprofile._checks.undercharge import undercharge
from pytest_memprofile._checks.unreleased import sleep, stray_device, teardown
from pytest_memprofile._data.figures import Figures, figures_of
from pytest_memprofile._data.policy import Policy, Tolerance
from pytest_memprofile._data.profile import Profile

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


@dataclass(frozen=True)
class MeasuringError:
    text: str  # as the probe reported it


@dataclass(frozen=True)
class OlderBaseline:
    lacks: tuple[str, ...]


@dataclass(frozen=True)
class Result:
    check: str
    case: Case
    finding: Finding
    caused_by: str | None = None  # the check whose failure explains this one


def examine(
    profile: Profile, baseline: Figures | None, policy: Policy, *, recording: bool
) -> Iterator[Result]:
    figures = figures_of(profile)
    stored = figures if recording else baseline
    whole = Case(profile, figures, stored, policy, Tolerance())
    for error in profile.errors:
        yield Result("measurement", whole, Finding("error", MeasuringError(error)))
    if profile.errors and not profile.phases:
        return  # its figures are zeros that nobody measured
    if baseline and baseline.not_yet_recorded and not recording:
        older = Finding("not_measured", OlderBaseline(baseline.not_yet_recorded))
        yield Result("baseline", whole, older)
    findings: dict[str, Finding] = {}
    asked_for_baseline = False
    for name, check in CHECKS.items():
        if not (profile.is_instance or name in _OF_ANY_OWNER):
            continue
        if name in policy.disabled:
            findings[name] = not_measured(Why.TURNED_OFF)
            continue
        finding = check(replace(whole, tolerance=tolerance(name, profile, policy)))
        if finding.baseline_missing:
            if asked_for_baseline:  # once says it all
                finding = not_measured(Why.NO_BASELINE)
            elif _only_warns(profile, policy):
                finding = replace(finding, status="warn")
            asked_for_baseline = True
        if _only_warns(profile, policy):
            hidden = (each for each in finding.hidden if not each.baseline_missing)
            finding = replace(finding, hidden=tuple(hidden))
        findings[name] = finding
    causes = symptoms(findings, figures, stored)
    yield from (
        Result(name, whole, finding, causes.get(name)) for name, finding in findings.items()
    )


def _only_warns(profile: Profile, policy: Policy) -> bool:
    if policy.missing_baseline == "auto":
        return profile.observed and not policy.marked
    return policy.missing_baseline == "warn"
