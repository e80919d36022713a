"""`request_leak`: memory that grows with each request, sleep or weight update."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_memprofile._checks.case import Case, Finding, message, no_baseline, not_measured
from pytest_memprofile._checks.evidence import (
    CYCLE,
    context_changes,
    is_in_cycles,
    kept_lines,
    sparkline,
)
from pytest_memprofile._checks.limits import fault_of
from pytest_memprofile._data.faults import AT_LIMITS
from pytest_memprofile._data.rates import (
    CACHE,
    CONTAINER,
    DEVICE,
    HOST,
    MIN_REPEATS,
    NATIVE,
    OUTSIDE_TORCH,
    Growth,
    Series,
    allowed_rate,
    growths,
    series_of,
)
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._data.trends import MIN_REQUEST_SAMPLES

_DISTINCT = "the gate's own: new lengths, seeds, schemas and media, n=2, and aborts in mid-prompt"
_SCHEMAS = "any with SamplingParams(structured_outputs=...), and a schema not sent before"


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
        return not_measured("the test made no request")
    return not_measured(
        f"it takes {MIN_REQUEST_SAMPLES} requests, or {MIN_REPEATS} sleeps or weight updates"
    )


def _unbounded_caches(case: Case) -> Iterator[Finding]:
    workload = case.profile.workload if case.profile.first_test else None
    for cache, size in workload.unbounded_caches.items() if workload else ():
        headline = f"{cache} has no bound, and keeps {format_size(size)} for each new schema"
        evidence = [("request", _SCHEMAS), ("fix", "give the GrammarCompiler a cache_limit_bytes")]
        fault = fault_of(case, "request_leak", size, subject=f"{AT_LIMITS}: {cache}")
        yield Finding("fail", message(headline, evidence), size, 0, fault=fault)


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
        text = f"keeps {format_size(size)} per {series.unit} over {series.log.count} {series.unit}s"
        return Finding("pass", text, size, allowed)
    headline, evidence = _headline(case, series, growth), _evidence(series, growth)
    if case.baseline is None:
        return no_baseline(headline, size, evidence)
    if case.is_not_yet_recorded("rates"):  # where it may be a known fault
        return replace(_leak(case, series, growth, allowed), needs_baseline=True)
    before = format_size(stored.get(name, 0))
    headline = f"{headline} (baseline {before}, allowed {format_size(allowed)})"
    text = message(headline, [*evidence, *context_changes(case)])
    return Finding("fail", text, size, allowed, needs_baseline=True)


def _leak(case: Case, series: Series, growth: Growth, allowed: int) -> Finding:
    size, subject = growth.size, series.name(growth.memory, "" if growth.held else " of a batch")
    fault = fault_of(case, "request_leak", size, growth.kept, subject)
    if growth.memory == HOST:  # a heap grows in steps, so the same leak's rate varies
        fault = replace(fault, tolerance_bytes=max(fault.tolerance_bytes, size // 10))
    headline = f"{_headline(case, series, growth)} (allowed {format_size(allowed)})"
    return Finding("fail", message(headline, _evidence(series, growth)), size, allowed, fault=fault)


def _headline(case: Case, series: Series, growth: Growth) -> str:
    who = f"{case.profile.name}'s {series.role}" if series.role else case.profile.name
    return f"{who} keeps {format_size(growth.size)} more {growth.memory} after every {series.unit}"


def _evidence(series: Series, growth: Growth) -> list[tuple[str, str]]:
    unit, held, kept, parts = series.unit, growth.held, growth.kept, growth.parts
    evidence = [
        (f"over {series.log.count} {unit}s  ", sparkline(held) if held else "sent in batches"),
        *kept_lines("kept", kept, each=f" per {unit}"),
        *([("request", _DISTINCT)] if series.is_workload else []),
    ]
    is_collected = held and 2 * series.log.collected_bytes > max(held) - held[0]
    if is_in_cycles(kept) or (growth.memory == DEVICE and is_collected):
        return [*evidence, *CYCLE]
    if growth.memory == OUTSIDE_TORCH:
        fix = "look for a library's handles, streams or buffers, made each time"
    elif growth.is_emptied:
        fix = "one of the test's last calls frees it; bound it until then, or record it"
    elif 2 * parts[CACHE] > growth.size:
        fix = f"make enough {unit}s to fill the cache, which shows that it evicts; or record it"
    elif growth.memory == HOST and 2 * parts.get(NATIVE, 0) > growth.size:
        fix = "no holder was found; record it only if it is a library's cache of kernels"
    else:
        fix = f"bound the cache; if it is bounded, make enough {unit}s to fill it"
    return [*evidence, ("fix", fix)]
