"""`request_leak`: memory that grows with each request, sleep or weight update."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_memprofile._checks.case import (
    Case,
    Finding,
    Why,
    no_baseline,
    not_measured,
)
from pytest_memprofile._checks.limits import fault_of
from pytest_memprofile._data.faults import AT_LIMITS
from pytest_memprofile._data.places import Line
from pytest_memprofile._data.rates import (
    CACHE,
    CONTAINER,
    DEVICE,
    HOST,
    NATIVE,
    Growth,
    Series,
    allowed_rate,
    growths,
    series_of,
)
from pytest_memprofile._data.trends import MIN_REQUEST_SAMPLES


@dataclass(frozen=True)
class Rate:
    series: Series
    growth: Growth
    stored: int | None = None  # where it is the baseline that the growth passes


@dataclass(frozen=True)
class UnboundedCache:
    name: str
    size: int  # for each new schema


def request_leak(case: Case) -> Finding:
    profile = case.profile
    findings = [
        _judge(case, series, growth)
        for series in series_of(profile)
        if profile.first_test or not series.is_workload
        for growth in growths(series.log)
    ]
    findings += _unbounded_caches(case)
    if failures := [finding for finding in findings if finding.status == "fail"]:
        failures.sort(key=lambda finding: finding.needs_baseline)
        return replace(failures[0], hidden=tuple(failures[1:]))
    if findings:
        return max(findings, key=lambda f: (f.measured or 0) / ((f.allowed or 0) + 1))
    if profile.requests is None:
        return not_measured(Why.NO_REQUEST)
    return not_measured(Why.TOO_FEW_REQUESTS)


def _unbounded_caches(case: Case) -> Iterator[Finding]:
    workload = case.profile.workload if case.profile.first_test else None
    for cache, size in workload.unbounded_caches.items() if workload else ():
        fault = fault_of(case, "request_leak", size, subject=f"{AT_LIMITS}: {cache}")
        yield Finding("fail", UnboundedCache(cache, size), size, 0, fault=fault)


def _judge(case: Case, series: Series, growth: Growth) -> Finding:
    size, parts = growth.size, growth.parts
    tolerance = case.tolerance.of(case.profile.weights_bytes) * series.allowances
    # No library keeps tensors unseen, so on the device only a stated limit sets growth apart.
    plain = size - parts[CACHE] if growth.memory == DEVICE else parts[CONTAINER]
    if plain > tolerance and not growth.is_emptied:  # which no update records as normal
        return _leak(case, series, growth, tolerance)
    name = series.name(growth.memory)
    stored = (case.baseline.rates if case.baseline else None) or {}
    allowed = allowed_rate(name, growth, stored)
    if case.is_not_yet_recorded("rates"):
        # It was recorded within the tolerance, save in a cache, over a few batches or if emptied.
        is_brief = growth.memory == HOST and len(growth.held) < MIN_REQUEST_SAMPLES
        unrecorded = parts[CACHE] + (parts.get(NATIVE, 0) if is_brief else 0)
        allowed = max(allowed, tolerance) + (size if growth.is_emptied else unrecorded)
    elif case.baseline is None or "request_leak" in case.policy.tolerances:
        allowed = max(allowed, stored.get(name, 0) + tolerance)
    if size <= allowed:
        return Finding("pass", Rate(series, growth), size, allowed)
    if case.baseline is None:
        return replace(no_baseline(Rate(series, growth), size), line=_line_of(growth))
    if case.is_not_yet_recorded("rates"):  # where it may be a known fault
        return replace(_leak(case, series, growth, allowed), needs_baseline=True)
    grounds = Rate(series, growth, stored.get(name, 0))
    return Finding("fail", grounds, size, allowed, needs_baseline=True, line=_line_of(growth))


def _leak(case: Case, series: Series, growth: Growth, allowed: int) -> Finding:
    size, subject = growth.size, series.name(growth.memory, "" if growth.held else " of a batch")
    fault = fault_of(case, "request_leak", size, growth.kept, subject)
    if growth.memory == HOST:  # a heap grows in steps, so the same leak's rate varies
        fault = replace(fault, tolerance_bytes=max(fault.tolerance_bytes, size // 10))
    return Finding("fail", Rate(series, growth), size, allowed, fault=fault, line=_line_of(growth))


def _line_of(growth: Growth) -> Line | None:
    """Only the largest: a smaller one is not what failed."""
    place = growth.kept[0].place if growth.kept else None
    return place.line if place else None
