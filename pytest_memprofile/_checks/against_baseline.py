"""`peak`, `kv_floor`, `load_peak` and `fragmentation`: figures against their stored values."""

from dataclasses import dataclass, replace

from pytest_memprofile._checks.calls import highest_call
from pytest_memprofile._checks.case import (
    JUDGED_EARLIER,
    NOT_YET_RECORDED,
    UNFINISHED,
    Case,
    Finding,
    Why,
    no_baseline,
    not_measured,
)
from pytest_memprofile._checks.changes import changes_in
from pytest_memprofile._checks.limits import allowance, token_allowance
from pytest_memprofile._data.figures import Figures, startup_peak_phase
from pytest_memprofile._data.profile import PhaseName

# The parts of a peak, each with the phase that it comes from.
PARTS: dict[str, PhaseName] = {
    "weights_bytes": "load",
    "buffers_bytes": "init",
    "startup_activation_bytes": "profile_run",
    "sampler_warm_up_bytes": "sampler_warm_up",
    "requests_activation_bytes": "requests",
    "requests_kept_bytes": "requests",
}


@dataclass(frozen=True)
class Ceiling:
    figure: str  # a field of `Figures`
    phase: PhaseName
    size: int
    stored: int | None = None
    is_unproven_gain: bool = False


@dataclass(frozen=True)
class PeakAndCall:
    """Two failures, at different lines."""

    of_phases: Finding
    of_call: Finding


@dataclass(frozen=True)
class KvBytes:
    size: int
    stored: Figures | None = None
    floor: int = 0


@dataclass(frozen=True)
class KvTokens:
    size: int
    tokens: int
    stored_size: int
    stored_tokens: int
    floor: int  # in tokens


def peak(case: Case) -> Finding:
    if case.profile.raised:
        return UNFINISHED
    call = highest_call(case)
    if not case.profile.is_instance:
        return call or not_measured(Why.NO_BASELINE)
    whole = _peak_of_phases(case)
    if call is None or call.status != "fail":
        return whole
    if whole.status != "fail":
        return call
    # What the rest of its process took is in no phase, so it may be another cause.
    named = {change.name for change in whole.changes}
    if all(change.name in named for change in call.changes if change.line):
        return whole
    return replace(whole, grounds=PeakAndCall(whole, call), changes=(*whole.changes, *call.changes))


def _peak_of_phases(case: Case) -> Finding:
    profile = case.profile
    highest = startup_peak_phase(profile)
    peaks: dict[str, PhaseName] = {
        "startup_peak_bytes": highest.name if highest else "load",
        "requests_peak_bytes": "requests",
    }
    parts = {
        name: of for name, of in PARTS.items() if getattr(case.baseline, name, None) is not None
    }
    findings = {
        name: _ceiling(case, name, phase)
        for name, phase in (peaks | parts).items()
        if getattr(case.figures, name) is not None
        if profile.first_test or phase == "requests"
    }
    if not findings:
        return not_measured(Why.NO_REQUEST)

    def severity(name: str) -> tuple[object, ...]:
        found = findings[name]
        # A part leads only if it moved clearly more than the whole, or has the lines that it lacks.
        moved = abs(sum(c.change_bytes * (1 if c.kind == "net" else 2) for c in found.changes))
        moved = moved if name in peaks else moved * 3 // 4
        is_failure = found.status == "fail"
        has_baseline = found.allowed is not None
        return is_failure, has_baseline, moved, name in peaks, found.measured

    return findings[max(findings, key=severity)]


def load_peak(case: Case) -> Finding:
    if case.figures.load_overshoot_bytes is None:
        return not_measured(Why.NOT_LOADED)
    if case.profile.raised:
        return UNFINISHED
    if not case.profile.first_test:
        return JUDGED_EARLIER
    found, loader = _ceiling(case, "load_overshoot_bytes", "load"), case.profile.loader
    if loader and loader.skipped and found.status == "pass" and not found.gained:
        return not_measured(Why.LOADER_SKIPPED)
    return found


def fragmentation(case: Case) -> Finding:
    if case.figures.fragmentation_bytes is None:
        return not_measured(Why.NO_CACHING_ALLOCATOR)
    if case.profile.raised:
        return UNFINISHED
    return _ceiling(case, "fragmentation_bytes", "requests")


def kv_floor(case: Case) -> Finding:
    cache, stored = case.figures.kv_cache_bytes, case.baseline
    if cache is None:
        return not_measured(Why.NO_KV_CACHE)
    if not case.profile.first_test:
        return JUDGED_EARLIER
    if stored is None or stored.kv_cache_bytes is None:
        return no_baseline(KvBytes(cache), cache)
    floor = stored.kv_cache_bytes - allowance("kv_cache_bytes", stored, case.profile, case.policy)
    grounds = KvBytes(cache, stored, floor)
    if cache >= floor:
        return _too_few_tokens(case, cache) or Finding("pass", grounds, cache, floor)
    before = stored.startup_peak_bytes or stored.kv_cache_bytes
    has_rise = (case.figures.startup_peak_bytes or 0) > before
    changes = changes_in(case, "startup_peak_bytes") if has_rise else ()
    return Finding("fail", grounds, cache, floor, needs_baseline=True, changes=changes)


def _too_few_tokens(case: Case, cache: int) -> Finding | None:
    stored, tokens = case.baseline, case.figures.kv_cache_tokens
    if stored is None or not stored.kv_cache_tokens or tokens is None:
        return None
    before = stored.kv_cache_tokens
    floor = before - token_allowance(stored, case.profile, case.policy)
    if tokens >= floor:
        return None
    grounds = KvTokens(cache, tokens, stored.kv_cache_bytes or 0, before, floor)
    # The floor is given in bytes too: what that many tokens would take now.
    in_bytes = round(floor * cache / max(tokens, 1))
    return Finding("fail", grounds, cache, in_bytes, needs_baseline=True)


def _ceiling(case: Case, figure: str, phase: PhaseName) -> Finding:
    size, stored = getattr(case.figures, figure), getattr(case.baseline, figure, None)
    grounds = Ceiling(figure, phase, size, stored)
    if case.baseline is None or stored is None:
        return NOT_YET_RECORDED if case.is_not_yet_recorded(figure) else no_baseline(grounds, size)
    slack = allowance(figure, case.baseline, case.profile, case.policy)
    allowed, rise = stored + slack, size - stored
    if abs(rise) <= slack:
        return Finding("pass", grounds, size, allowed)
    if rise < 0 and _is_unproven_gain(case, figure):
        return Finding("pass", replace(grounds, is_unproven_gain=True), size, allowed)
    changes = () if figure == "fragmentation_bytes" else changes_in(case, figure)
    moved = Finding("fail", grounds, size, allowed, needs_baseline=True, changes=changes)
    return moved if rise > 0 else replace(moved, status="pass", gained=-rise)


def _is_unproven_gain(case: Case, figure: str) -> bool:
    """What a profile run gives up goes to the KV cache, whether or not requests still need it."""
    stored, now = case.baseline, case.figures
    if stored is None or figure not in ("startup_activation_bytes", "startup_peak_bytes"):
        return False
    slack = allowance("startup_activation_bytes", stored, case.profile, case.policy)
    fall = (stored.startup_activation_bytes or 0) - (now.startup_activation_bytes or 0)
    return fall > slack and case.profile.sizing is not None and not (stored.limits and now.limits)
