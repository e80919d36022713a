"""`request_leak`: memory that grows with each request, sleep or weight update."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pytest_memprofile._checks.case import (
    Case,
    Finding,
    message,
    not_measured,
    only_a_warning,
)
from pytest_memprofile._checks.evidence import CYCLE, is_in_cycles, kept_lines, sparkline
from pytest_memprofile._checks.limits import fault_of
from pytest_memprofile._data.faults import AT_LIMITS
from pytest_memprofile._data.profile import Profile, Requests, Retained
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._data.trends import MIN_REQUEST_SAMPLES, request_growth

MIN_REPEATS = 8
_MIN_BATCHES = 6  # the second half then has three steps, and one of them alone proves nothing
_DISTINCT = "the gate's own: new lengths, seeds, schemas and media, n=2, and aborts in mid-prompt"
_SCHEMAS = "any with SamplingParams(structured_outputs=...), and a schema not sent before"


@dataclass(frozen=True)
class _Series:
    log: Requests
    who: str
    unit: str
    allowances: int = 1
    is_workload: bool = False


@dataclass(frozen=True)
class _Growth:
    """In one place, for each request."""

    memory: str
    size: int
    held: Sequence[int] = ()
    kept: Sequence[Retained] = ()
    doubt: str | None = None


def request_leak(case: Case) -> Finding:
    every_series = (*own_series(case.profile), *_at_limits(case.profile))
    findings = [
        _judge(case, series, growth) for series in every_series for growth in _growths(series.log)
    ]
    findings += _unbounded_caches(case)
    if failures := [finding for finding in findings if finding.status == "fail"]:
        return replace(failures[0], hidden=tuple(failures[1:]))
    if findings:
        first = next((finding for finding in findings if finding.status == "warn"), None)
        return first or max(findings, key=lambda f: (f.measured or 0) / ((f.allowed or 0) + 1))
    if case.profile.requests is None:
        return not_measured("the test made no request")
    return not_measured(
        f"it takes {MIN_REQUEST_SAMPLES} requests, or {MIN_REPEATS} sleeps or weight updates"
    )


def own_series(profile: Profile) -> Iterator[_Series]:
    """Of the test's own requests."""
    requests = profile.requests
    if requests and requests.count >= MIN_REQUEST_SAMPLES:
        yield _Series(requests, profile.name, "request")
    for role, log in requests.processes.items() if requests else ():
        if log.count >= MIN_REQUEST_SAMPLES:
            yield _Series(log, f"{profile.name}'s {role}", "request")
    for phase in profile.phases:
        if phase.repeats and phase.repeats.count >= MIN_REPEATS:
            # Each request in between has its own allowance.
            between = requests.count // phase.repeats.count if requests else 0
            unit = phase.name.replace("_", " ")
            yield _Series(phase.repeats, profile.name, unit, 1 + between)


def _at_limits(profile: Profile) -> Iterator[_Series]:
    if profile.first_test and profile.workload and (log := profile.workload.requests):
        yield _Series(log, profile.name, "request", is_workload=True)
        for role, other in log.processes.items():
            yield _Series(other, f"{profile.name}'s {role}", "request", is_workload=True)


def _unbounded_caches(case: Case) -> Iterator[Finding]:
    workload = case.profile.workload if case.profile.first_test else None
    for cache, size in workload.unbounded_caches.items() if workload else ():
        headline = f"{cache} has no bound, and keeps {format_size(size)} for each new schema"
        evidence = [("request", _SCHEMAS), ("fix", "give the GrammarCompiler a cache_limit_bytes")]
        fault = fault_of(case, "request_leak", size, subject=f"{AT_LIMITS}: {cache}")
        yield Finding("fail", message(headline, evidence), size, 0, fault=fault)


def _growths(log: Requests) -> Iterator[_Growth]:
    def growth_of(held: Sequence[int], confirmed: int | None) -> int:
        growth = request_growth(log.served, held)
        return growth if confirmed is None else min(growth, confirmed)

    if len(log.served) >= _MIN_BATCHES:
        held, kept = log.device_bytes, log.kept_on_device
        yield _Growth("device memory", growth_of(held, log.outlived_on_device), held, kept)
        held, kept = log.host_bytes, log.kept_on_host
        in_batches = len(log.served) < MIN_REQUEST_SAMPLES <= log.count
        doubt = "so few batches may still be warming up; send more" if in_batches else None
        doubt = None if any(group.holder for group in kept) else doubt
        yield _Growth("host memory", growth_of(held, log.outlived_on_host), held, kept, doubt)
        if held := log.outside_torch_bytes:
            confirmed = log.confirmed_outside_torch
            doubt = "it may be another process's; make more requests" if confirmed is None else None
            memory = "device memory outside torch"
            yield _Growth(memory, growth_of(held, confirmed), held, doubt=doubt)
    for memory, batch in (("device", log.batch_on_device), ("host", log.batch_on_host)):
        if batch is not None:
            size = sum(group.total_bytes for group in batch)
            yield _Growth(f"{memory} memory", size, kept=batch)


def _judge(case: Case, series: _Series, growth: _Growth) -> Finding:
    size, unit, kept = growth.size, series.unit, growth.kept
    allowed = case.tolerance.of(case.profile.weights_bytes) * series.allowances
    over = f"over {series.log.count} {unit}s"
    if size <= allowed:
        return Finding("pass", f"keeps {format_size(size)} per {unit} {over}", size, allowed)
    headline = (
        f"{series.who} keeps {format_size(size)} more {growth.memory} "
        f"after every {unit} (allowed {format_size(allowed)})"
    )
    held = growth.held
    evidence = [
        (f"{over}  ", sparkline(held) if held else "sent in batches"),
        *kept_lines("kept", kept, each=f" per {unit}"),
    ]
    bounded = sum(group.total_bytes for group in kept if group.bound)
    # Growth and its holders are measured over different requests, so they agree only roughly.
    if size - bounded <= max(allowed, bounded // 10):
        holder = next(f"{group.holder} ({group.bound})" for group in kept if group.bound)
        headline = f"{headline}, in a bounded cache that is still filling: {holder}"
        evidence.append(("fix", f"make enough {unit}s to fill it, which shows that it evicts"))
        return Finding("warn", message(headline, evidence), size, allowed)
    if held is series.log.outside_torch_bytes and held:
        evidence.append(("fix", "look for a library's handles, streams or buffers, made each time"))
    elif is_in_cycles(kept) or (
        held is series.log.device_bytes and 2 * series.log.collected_bytes > max(held) - held[0]
    ):
        evidence += CYCLE
    else:
        evidence.append(
            ("fix", f"bound the cache; if it is bounded, make enough {unit}s to fill it")
        )
    role = series.who.removeprefix(case.profile.name).removeprefix("'s ")
    subject = f"{growth.memory} for each {unit}{'' if held else ' of a batch'}"
    if series.is_workload:
        evidence.insert(-1, ("request", _DISTINCT))
    subject = ": ".join(filter(None, (AT_LIMITS if series.is_workload else "", role, subject)))
    fault = fault_of(case, "request_leak", size, kept, subject)
    if growth.memory == "host memory":  # a heap grows in steps, so the same leak's rate varies
        fault = replace(fault, tolerance_bytes=max(fault.tolerance_bytes, size // 10))
    finding = Finding("fail", message(headline, evidence), size, allowed, fault=fault)
    return only_a_warning(finding, growth.doubt) if growth.doubt else finding
