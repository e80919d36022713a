"""`peak`, `kv_floor`, `load_peak` and `fragmentation`: one figure against its stored value."""

from pytest_memprofile._checks.case import (
    COUNTED_LESS,
    JUDGED_EARLIER,
    Case,
    Evidence,
    Finding,
    message,
    no_baseline,
    not_measured,
    only_a_warning,
)
from pytest_memprofile._checks.evidence import PHASES, context_changes, largest_in
from pytest_memprofile._data.figures import THREADS, startup_peak_phase
from pytest_memprofile._data.profile import PhaseName
from pytest_memprofile._data.sizes import MiB, format_change, format_size

_UNFINISHED = not_measured("start-up did not finish")
# torch's CPU attention gives each thread a block of 256 × 512 scores in float32, and a few more.
_SCRATCH_A_THREAD = 2 * MiB


def peak(case: Case) -> Finding:
    profile, now, stored = case.profile, case.figures, case.baseline
    if profile.raised:
        return _UNFINISHED
    highest = startup_peak_phase(profile)
    peaks: list[tuple[PhaseName, int | None, int | None]] = [
        (
            highest.name if highest else "load",
            now.startup_peak_bytes if profile.first_test else None,
            stored.startup_peak_bytes if stored else None,
        ),
        ("requests", now.requests_peak_bytes, stored.requests_peak_bytes if stored else None),
    ]
    aside = ", KV cache aside," if profile.kv_cache_bytes else ""
    findings = []
    for phase, measured, baseline in peaks:
        if measured is not None:
            subject = f"the peak {PHASES[phase]}{aside} is"
            evidence = [*_weights_change(case), *largest_in(profile, phase)]
            found = _ceiling(
                case, subject, measured, baseline, reference=baseline, evidence=evidence
            )
            doubt = _doubt(case, phase, found) if found.status == "fail" else None
            findings.append(only_a_warning(found, doubt) if doubt else found)
    if not findings:
        return not_measured("the test made no request")
    return max(
        findings,
        key=lambda f: (f.status == "fail", f.status == "warn", not f.baseline_missing, f.measured),
    )


def _doubt(case: Case, phase: PhaseName, finding: Finding) -> str | None:
    """Why a higher peak may not be the code's doing."""
    profile = case.profile
    if case.baseline_counted_less and profile.indirect_work and phase == "requests":
        return COUNTED_LESS
    if case.baseline is None or finding.measured is None or finding.allowed is None:
        return None
    excess = finding.measured - finding.allowed
    if case.baseline_counted_less and excess <= profile.unregistered_bytes:
        return COUNTED_LESS
    before, now = (figures.context.get(THREADS, "") for figures in (case.baseline, case.figures))
    more_threads = int(now) - int(before) if before.isdecimal() and now.isdecimal() else 0
    if phase != "load" and excess <= more_threads * _SCRATCH_A_THREAD:
        return "CPU kernels take scratch space for each thread; fix torch.set_num_threads to tell"
    return None


def load_peak(case: Case) -> Finding:
    if case.figures.load_overshoot_bytes is None:
        return not_measured("the instance was not loaded under the gate")
    if case.profile.raised:
        return _UNFINISHED
    if not case.profile.first_test:
        return JUDGED_EARLIER
    return _ceiling(
        case,
        "above the weights that stay, loading briefly takes",
        case.figures.load_overshoot_bytes,
        case.baseline.load_overshoot_bytes if case.baseline else None,
        reference=case.baseline.weights_bytes if case.baseline else None,
        evidence=[
            *largest_in(case.profile, "load"),
            ("fix", "convert one tensor at a time, and free each original as you go"),
        ],
    )


def fragmentation(case: Case) -> Finding:
    if case.figures.fragmentation_bytes is None:
        return not_measured("only a real device's caching allocator fragments")
    if case.profile.raised:
        return _UNFINISHED
    stored = case.baseline.fragmentation_bytes if case.baseline else None
    return _ceiling(
        case,
        "above what is allocated, the allocator reserves",
        case.figures.fragmentation_bytes,
        stored,
        reference=stored,
        evidence=[("fix", "reuse buffers of a few sizes, or turn on expandable_segments")],
    )


def kv_floor(case: Case) -> Finding:
    cache, stored = case.figures.kv_cache_bytes, case.baseline
    if cache is None:
        return not_measured("the instance has no KV cache")
    if not case.profile.first_test:
        return JUDGED_EARLIER
    if stored is None or stored.kv_cache_bytes is None:
        return no_baseline(f"the KV cache is {format_size(cache)}", cache)
    before = stored.kv_cache_bytes
    floor = before - case.tolerance.of((stored.budget_bytes or before) - before)
    against = f"baseline {format_size(before)}, floor {format_size(floor)}"
    if cache >= floor:
        return Finding("pass", f"the KV cache is {format_size(cache)} ({against})", cache, floor)
    headline = (
        f"the KV cache shrank by {format_size(before - cache)} to {format_size(cache)} ({against})"
    )
    evidence = [
        *_change("budget", stored.budget_bytes, case.figures.budget_bytes),
        *_weights_change(case),
        *_change("start-up", stored.startup_peak_bytes, case.figures.startup_peak_bytes),
        *context_changes(case),
    ]
    return Finding("fail", message(headline, evidence), cache, floor, needs_baseline=True)


def _ceiling(
    case: Case,
    subject: str,
    measured: int,
    stored: int | None,
    *,
    reference: int | None,
    evidence: Evidence,
) -> Finding:
    headline = f"{subject} {format_size(measured)}"
    if stored is None:
        return no_baseline(headline, measured)
    allowed = stored + case.tolerance.of(reference or 0)
    against = f"baseline {format_size(stored)}, allowed {format_size(allowed)}"
    if measured <= allowed:
        return Finding("pass", f"{headline} ({against})", measured, allowed)
    headline = f"{headline}, up by {format_size(measured - stored)} ({against})"
    text = message(headline, [*context_changes(case), *evidence])
    return Finding("fail", text, measured, allowed, needs_baseline=True)


def _weights_change(case: Case) -> Evidence:
    stored = case.baseline.weights_bytes if case.baseline else None
    return _change("weights", stored, case.figures.weights_bytes)


def _change(label: str, before: int | None, now: int | None) -> Evidence:
    if before is None or now is None or format_size(before) == format_size(now):
        return []
    return [(label, f"{format_size(before)} → {format_size(now)} ({format_change(now - before)})")]
