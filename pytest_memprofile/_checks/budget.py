"""`fraction`, `neighbour` and `profile_covers_run`: an engine against its own budget."""

from dataclasses import dataclass, replace

from pytest_memprofile._checks.case import (
    JUDGED_EARLIER,
    Case,
    Finding,
    Why,
    not_measured,
)
from pytest_memprofile._checks.limits import fault_of
from pytest_memprofile._data.figures import Figures, peak_less_kv_cache
from pytest_memprofile._data.profile import SERVING, Phase, PhaseName, Profile, Sizing

# Where stock engines pass their budgets.
_UNBUDGETED = ("sampler_warm_up", "weight_update")


@dataclass(frozen=True)
class Budget:
    budget: int
    held: int  # less graphs and the driver's own
    slack: int
    unbudgeted_in: PhaseName | None = None  # the work that takes it past its budget
    ignores_fraction: bool = False
    lost_by_graphs: int = 0  # what was set aside for them, and the KV cache has taken


@dataclass(frozen=True)
class StatedCache:
    stated: int
    size: int
    made_in: Phase | None = None  # if it is this phase that took too much


@dataclass(frozen=True)
class Charge:
    sizing: Sizing
    unexplained_beside: int | None = None  # others' memory, if the excess cannot be that


@dataclass(frozen=True)
class Coverage:
    requests: Phase
    used: int
    profiled: int
    kept_in: PhaseName | None = None  # if what phases keep explains the excess
    kept: int = 0


def fraction(case: Case) -> Finding:
    profile = case.profile
    if profile.stated_kv_cache_bytes is not None:
        return _stated_kv_cache(case, profile.stated_kv_cache_bytes)
    budget = profile.budget_bytes
    if budget is None:
        return not_measured(Why.NO_FRACTION)
    held = profile.peak_bytes - profile.graph_bytes - profile.driver_bytes
    slack = case.tolerance.of(budget)
    allowed, total = budget + slack, held + profile.graph_bytes
    unbudgeted = _unbudgeted_bytes(profile)
    grounds = Budget(budget, held, slack)
    highest = max(profile.phases, key=lambda phase: phase.peak_bytes, default=None)
    if held > allowed and _never_reads_its_fraction(profile):
        return Finding("warn", replace(grounds, ignores_fraction=True), held, allowed)
    if held - unbudgeted > allowed:
        fault = fault_of(case, "fraction", held - budget, highest.largest[:1] if highest else ())
        return Finding("fail", grounds, held, allowed, fault=fault)
    if total - unbudgeted > allowed and (lost := _lost_set_aside(case, slack)) > slack:
        return Finding(
            "fail", replace(grounds, lost_by_graphs=lost), total, allowed, needs_baseline=True
        )
    if held > allowed and highest:
        return Finding("warn", replace(grounds, unbudgeted_in=highest.name), held, allowed)
    return Finding("pass", grounds, held, allowed)


def _never_reads_its_fraction(profile: Profile) -> bool:
    """As a server that only runs a multimodal model's encoder, and makes no profile run."""
    return profile.kv_cache_bytes == 0 and profile.sizing is None


def _unbudgeted_bytes(profile: Profile) -> int:
    """How much of the peak is down to work that engines are known not to budget for."""
    phases = [p for p in profile.phases if profile.first_test or p.name in SERVING]
    budgeted = (phase.peak_bytes for phase in phases if phase.name not in _UNBUDGETED)
    return max((phase.peak_bytes for phase in phases), default=0) - max(budgeted, default=0)


def _lost_set_aside(case: Case, slack: int) -> int:
    """What the KV cache has gained since the baseline, and nothing else has given up."""

    def beside_cache(figures: Figures) -> int:
        return (figures.budget_bytes or 0) - (figures.kv_cache_bytes or 0)

    stored, now = case.baseline, case.figures
    if stored is None or None in (stored.budget_bytes, stored.kv_cache_bytes, now.kv_cache_bytes):
        return 0
    before = stored.startup_peak_bytes or 0
    was_within = before - case.profile.driver_bytes <= beside_cache(stored) + slack
    if not was_within and stored.context.get("graph estimate", "0 B") == "0 B":
        return 0  # the engine has never set anything aside
    given_up = max(before - (now.startup_peak_bytes or 0), 0)
    return beside_cache(stored) - beside_cache(now) - given_up


def _stated_kv_cache(case: Case, stated: int) -> Finding:
    cache = case.profile.kv_cache_bytes
    if cache is None:
        return not_measured(Why.KV_CACHE_NOT_MADE)
    allowed = stated + case.tolerance.of(stated)
    made = case.profile.phase("kv_cache")
    taken = made.end_bytes - made.start_bytes if made else 0
    # The phase also makes block tables and the like, which grow with the engine, not the cache.
    limit = stated + case.tolerance.of(max(stated, case.profile.budget_bytes or 0))
    fault = fault_of(case, "fraction", max(cache, taken) - stated, subject="the stated KV cache")
    if cache > allowed:
        return Finding("fail", StatedCache(stated, cache), cache, allowed, fault=fault)
    if made is None or taken <= limit:
        return Finding("pass", StatedCache(stated, cache), cache, allowed)
    return Finding("fail", StatedCache(stated, taken, made), taken, limit, fault=fault)


def neighbour(case: Case) -> Finding:
    sizing = case.profile.sizing
    if sizing is None:
        return not_measured(Why.NOT_SIZED)
    if not case.profile.first_test:
        return JUDGED_EARLIER
    slack = case.tolerance.of(sizing.own_bytes)
    allowed = sizing.own_bytes + slack
    excess = sizing.charged_bytes - sizing.own_bytes
    others = max(sizing.others_before_bytes, sizing.others_after_bytes)
    if abs(sizing.others_after_bytes - sizing.others_before_bytes) > slack:
        return Finding("warn", Charge(sizing), sizing.charged_bytes, allowed)
    if excess <= slack:
        return Finding("pass", Charge(sizing), sizing.charged_bytes, allowed)
    # A reading of the whole device has this process's own context in it too.
    on_device = others + case.profile.driver_bytes
    if others <= slack or excess > on_device + max(slack, case.tolerance.of(others)):
        return Finding("pass", Charge(sizing, unexplained_beside=others), sizing.charged_bytes)
    fault = fault_of(case, "neighbour", excess)
    return Finding("fail", Charge(sizing), sizing.charged_bytes, allowed, fault=fault)


def profile_covers_run(case: Case) -> Finding:
    profile = case.profile
    profile_run = profile.phase("profile_run")
    # A warm-up after the engine's own is the requests that a shared fixture made.
    serving = [phase for phase in profile.phases if phase.name == "warm_up"][1:]
    serving += [phase for phase in profile.phases if phase.name == "requests"]
    requests = max(serving, key=lambda phase: phase.peak_bytes, default=None)
    if profile_run is None:
        return not_measured(Why.NO_PROFILE_RUN)
    if requests is None:
        return not_measured(Why.NO_REQUEST)
    profiled = peak_less_kv_cache(profile, profile_run)
    used = peak_less_kv_cache(profile, requests) - profile.graph_bytes
    captured = sum(p.end_bytes - p.start_bytes for p in profile.phases if p.name == "graph_capture")
    set_aside = profile.sizing.for_graphs_bytes if profile.sizing else 0
    allowed = profiled + case.tolerance.of(profiled) + min(max(captured, 0), set_aside)
    grounds = Coverage(requests, used, profiled)
    if used <= allowed:
        return Finding("pass", grounds, used, allowed)
    kept = {p.name: sum(group.total_bytes for group in p.kept) for p in profile.phases if p.kept}
    if kept and sum(kept.values()) >= used - allowed:
        when = max(kept, key=kept.__getitem__)
        grounds = replace(grounds, kept_in=when, kept=kept[when])
    fault = fault_of(case, "profile_covers_run", used - profiled, requests.largest[:1])
    return Finding("fail", grounds, used, allowed, fault=fault)
