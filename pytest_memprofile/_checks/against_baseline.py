"""`peak`, `kv_floor`, `load_peak` and `fragmentation`: figures against their stored values."""

from dataclasses import replace

from pytest_memprofile._checks.calls import highest_call
from pytest_memprofile._checks.case import (
    JUDGED_EARLIER,
    NOT_YET_RECORDED,
    UNFINISHED,
    Case,
    Evidence,
    Finding,
    message,
    no_baseline,
    not_measured,
)
from pytest_memprofile._checks.changes import change_lines, changes_in
from pytest_memprofile._checks.evidence import CYCLE, PHASES, context_changes, largest_in
from pytest_memprofile._checks.limits import allowance, token_allowance
from pytest_memprofile._data.figures import startup_peak_phase
from pytest_memprofile._data.profile import PhaseName
from pytest_memprofile._data.sizes import MiB, format_change, format_size

# For each part of a peak: a short label, a headline's subject, and the phase that it comes from.
_PARTS: dict[str, tuple[str, str, PhaseName]] = {
    "weights_bytes": ("weights", "the weights take", "load"),
    "buffers_bytes": ("buffers", "the buffers that start-up keeps take", "init"),
    "startup_activation_bytes": ("profiling", "activation in the profile run is", "profile_run"),
    "sampler_warm_up_bytes": ("sampler", "the sampler's warm-up takes", "sampler_warm_up"),
    "requests_activation_bytes": ("requests", "activation during requests is", "requests"),
    "requests_kept_bytes": ("retained", "what requests leave in the instance takes", "requests"),
}


def peak(case: Case) -> Finding:
    if case.profile.raised:
        return UNFINISHED
    call = highest_call(case)
    if not case.profile.is_instance:
        return call or not_measured("there is no baseline")
    whole = _peak_of_phases(case)
    if call is None or call.status != "fail":
        return whole
    if whole.status != "fail":
        return call
    # What the rest of its process took is in no phase, so it may be another cause.
    named = {change.name for change in whole.changes}
    if all(change.name in named for change in call.changes if change.line):
        return whole
    text = message(whole.message, [("also", call.headline)]) + call.evidence
    return replace(whole, message=text, changes=(*whole.changes, *call.changes))


def _peak_of_phases(case: Case) -> Finding:
    profile = case.profile
    highest = startup_peak_phase(profile)
    peaks: dict[str, PhaseName] = {
        "startup_peak_bytes": highest.name if highest else "load",
        "requests_peak_bytes": "requests",
    }
    aside = ", KV cache aside," if profile.kv_cache_bytes else ""
    held = {name: (f"the peak {PHASES[phase]}{aside} is", phase) for name, phase in peaks.items()}
    if case.baseline:
        stored = (name for name in _PARTS if getattr(case.baseline, name) is not None)
        held |= {name: _PARTS[name][1:] for name in stored}
        buffers = case.figures.buffers_bytes or 0, case.baseline.buffers_bytes or 0
        if "buffers_bytes" in held and min(buffers) < 0:
            net = "the buffers that start-up keeps, less what it frees of what loading left, take"
            held["buffers_bytes"] = net, "init"
    findings = {
        name: _hold_peak(case, name, subject, phase)
        for name, (subject, phase) in held.items()
        if getattr(case.figures, name) is not None
        if profile.first_test or phase == "requests"
    }
    if not findings:
        return not_measured("the test made no request")

    def severity(name: str) -> tuple[object, ...]:
        found = findings[name]
        # A part leads only if it moved clearly more than the whole, or has the lines that it lacks.
        moved = abs(sum(c.change_bytes * (1 if c.kind == "net" else 2) for c in found.changes))
        moved = moved if name in peaks else moved * 3 // 4
        is_failure = found.status == "fail"
        has_baseline = found.allowed is not None
        return is_failure, has_baseline, moved, name in peaks, found.measured

    return findings[max(findings, key=severity)]


def _hold_peak(case: Case, figure: str, subject: str, phase: PhaseName) -> Finding:
    evidence = list(largest_in(case.profile, phase))
    if case.by_place:
        # The changes take the place of the largest allocations.
        remarks = (line for line in evidence if line in CYCLE or line[0] == "when")
        evidence = [*_parts_changed(case, but=figure), *remarks]
    else:
        evidence = [*_change(case, "weights", "weights_bytes"), *evidence]
    return _ceiling(case, subject, figure, evidence)


def load_peak(case: Case) -> Finding:
    if case.figures.load_overshoot_bytes is None:
        return not_measured("the instance was not loaded under the gate")
    if case.profile.raised:
        return UNFINISHED
    if not case.profile.first_test:
        return JUDGED_EARLIER
    evidence = [
        *(() if case.by_place else largest_in(case.profile, "load")),
        ("fix", "convert one tensor at a time, and free each original as you go"),
    ]
    subject = "above the weights that stay, loading briefly takes"
    found, loader = _ceiling(case, subject, "load_overshoot_bytes", evidence), case.profile.loader
    if loader and loader.skipped and found.status == "pass" and not found.gained:
        why = f"the model's own load_weights did not run: {loader.skipped}"
        return not_measured(f"{why}; the rest of loading is within its baseline")
    return found


def fragmentation(case: Case) -> Finding:
    if case.figures.fragmentation_bytes is None:
        return not_measured("the generic device has no caching allocator, so nothing fragments")
    if case.profile.raised:
        return UNFINISHED
    evidence = [("fix", "reuse buffers of a few sizes, or turn on expandable_segments")]
    subject = "above what is allocated, the allocator reserves"
    return _ceiling(case, subject, "fragmentation_bytes", evidence)


def kv_floor(case: Case) -> Finding:
    cache, stored = case.figures.kv_cache_bytes, case.baseline
    if cache is None:
        return not_measured("the instance has no KV cache")
    if not case.profile.first_test:
        return JUDGED_EARLIER
    if stored is None or stored.kv_cache_bytes is None:
        return no_baseline(f"the KV cache is {format_size(cache)}", cache)
    before = stored.kv_cache_bytes
    floor = before - allowance("kv_cache_bytes", stored, case.profile, case.policy)
    against = _against(before, floor, "floor")
    if cache >= floor:
        passed = Finding("pass", f"the KV cache is {format_size(cache)} ({against})", cache, floor)
        return _too_few_tokens(case, cache) or passed
    headline = (
        f"the KV cache shrank by {format_size(before - cache)} to {format_size(cache)} ({against})"
    )
    evidence = list(_change(case, "budget", "budget_bytes"))
    if stored.kv_cache_tokens and (tokens := case.figures.kv_cache_tokens) is not None:
        evidence.append(("tokens", f"{stored.kv_cache_tokens:,} → {tokens:,}"))
    evidence += _change(case, "weights", "weights_bytes")
    evidence += _change(case, "start-up", "startup_peak_bytes")
    has_rise = (case.figures.startup_peak_bytes or 0) > (stored.startup_peak_bytes or before)
    changes = changes_in(case, "startup_peak_bytes") if has_rise else ()
    evidence += [*change_lines(changes, case.profile), *context_changes(case)]
    text = message(headline, evidence)
    return Finding("fail", text, cache, floor, needs_baseline=True, changes=changes)


def _too_few_tokens(case: Case, cache: int) -> Finding | None:
    stored, tokens = case.baseline, case.figures.kv_cache_tokens
    if stored is None or not stored.kv_cache_tokens or tokens is None:
        return None
    before = stored.kv_cache_tokens
    floor = before - token_allowance(stored, case.profile, case.policy)
    if tokens >= floor:
        return None
    headline = (
        f"the KV cache holds {before - tokens:,} fewer tokens: {tokens:,} in {format_size(cache)} "
        f"(baseline {before:,}, floor {floor:,})"
    )
    largest = made.largest[:1] if (made := case.profile.phase("kv_cache")) else ()
    was, now = (stored.kv_cache_bytes or 0) / before, cache / max(tokens, 1)
    evidence = [
        ("per token", f"{format_size(was)} → {format_size(now)}"),
        *(("cache", f"allocated at {kept.line}") for kept in largest if kept.line),
        *context_changes(case),
        ("fix", "look at the cache's dtype, its page size and its padding"),
    ]
    # The floor is given in bytes too: what that many tokens would take now.
    return Finding("fail", message(headline, evidence), cache, round(floor * now), True)


def _ceiling(case: Case, subject: str, figure: str, evidence: Evidence) -> Finding:
    measured = getattr(case.figures, figure)
    headline = f"{subject} {format_size(measured)}"
    if case.baseline is None or (stored := getattr(case.baseline, figure)) is None:
        is_too_old = case.is_not_yet_recorded(figure)
        return NOT_YET_RECORDED if is_too_old else no_baseline(headline, measured)
    slack = allowance(figure, case.baseline, case.profile, case.policy)
    allowed, rise = stored + slack, measured - stored
    against = _against(stored, allowed, "allowed")
    if abs(rise) <= slack:
        return Finding("pass", f"{headline} ({against})", measured, allowed)
    changes = () if figure == "fragmentation_bytes" else changes_in(case, figure)
    listed = [*change_lines(changes, case.profile), *context_changes(case)]
    if rise < 0 and _is_unproven_gain(case, figure):
        unproven = "a gain only if requests need less too, which its limits would show"
        return Finding(
            "pass", f"{headline}, down by {format_size(-rise)}: {unproven}", measured, allowed
        )
    if rise < 0:
        text = message(f"{headline}, down by {format_size(-rise)} ({against})", listed)
        return Finding("pass", text, measured, allowed, True, changes=changes, gained=-rise)
    text = message(f"{headline}, up by {format_size(rise)} ({against})", [*listed, *evidence])
    return Finding("fail", text, measured, allowed, needs_baseline=True, changes=changes)


def _is_unproven_gain(case: Case, figure: str) -> bool:
    """What a profile run gives up goes to the KV cache, whether or not requests still need it."""
    stored, now = case.baseline, case.figures
    if stored is None or figure not in ("startup_activation_bytes", "startup_peak_bytes"):
        return False
    slack = allowance("startup_activation_bytes", stored, case.profile, case.policy)
    fall = (stored.startup_activation_bytes or 0) - (now.startup_activation_bytes or 0)
    return fall > slack and case.profile.sizing is not None and not (stored.limits and now.limits)


def _against(stored: int, limit: int, label: str) -> str:
    """A limit that would round to the baseline is given as its difference from that."""
    is_alike = limit != stored and format_size(limit) == format_size(stored)
    shown = format_change(limit - stored) if is_alike else format_size(limit)
    return f"baseline {format_size(stored)}, {label} {shown}"


def _parts_changed(case: Case, *, but: str) -> Evidence:
    for figure, (label, _, phase) in _PARTS.items():
        if figure != but and (case.profile.first_test or phase == "requests"):
            yield from _change(case, label, figure, at_least=MiB)


def _change(case: Case, label: str, figure: str, *, at_least: int = 0) -> Evidence:
    before, now = getattr(case.baseline, figure, None), getattr(case.figures, figure)
    if before is None or now is None or abs(now - before) < at_least:
        return []
    if not at_least and format_size(before) == format_size(now):
        return []
    return [(label, f"{format_size(before)} → {format_size(now)} ({format_change(now - before)})")]
