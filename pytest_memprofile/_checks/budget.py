"""`fraction`, `neighbour` and `profile_covers_run`: an engine against its own budget."""

from pytest_memprofile._checks.case import (
    JUDGED_EARLIER,
    Case,
    Evidence,
    Finding,
    message,
    not_measured,
)
from pytest_memprofile._checks.evidence import PHASES, context_changes, made_of, sizing_lines
from pytest_memprofile._checks.limits import fault_of
from pytest_memprofile._data.figures import Figures, peak_less_kv_cache
from pytest_memprofile._data.profile import REST_OF_PROCESS, SERVING, Profile
from pytest_memprofile._data.sizes import format_size

# Where stock engines pass their budgets, and what can be done about it.
_UNBUDGETED = {
    "sampler_warm_up": (
        "the engine warms its sampler up with settings that its profile run lacks",
        "lower max_num_seqs, or leave that much of the device free",
    ),
    "weight_update": (
        "the engine sets nothing aside for a weight update",
        "sleep, wake only the weights, update them, and then wake the KV cache",
    ),
}


def fraction(case: Case) -> Finding:
    profile = case.profile
    if profile.stated_kv_cache_bytes is not None:
        return _stated_kv_cache(case, profile.stated_kv_cache_bytes)
    budget = profile.budget_bytes
    if budget is None:
        return not_measured("the instance was given no fraction")
    held = profile.peak_bytes - profile.graph_bytes - profile.driver_bytes
    slack = case.tolerance.of(budget)
    allowed, total = budget + slack, held + profile.graph_bytes
    unbudgeted = _unbudgeted_bytes(profile)
    headline = f"{profile.name} held {format_size(held - budget)} more than its budget"
    if held > allowed and _never_reads_its_fraction(profile):
        cause = "an engine that has no KV cache does not apply its fraction"
        fix = "raise its gpu_memory_utilization, and leave it that much of the device"
        evidence = [*_account(profile, held, slack), ("fix", fix)]
        return Finding("warn", message(f"{headline}: {cause}", evidence), held, allowed)
    if held - unbudgeted > allowed:
        highest = max(profile.phases, key=lambda phase: phase.peak_bytes, default=None)
        fault = fault_of(case, "fraction", held - budget, highest.largest[:1] if highest else ())
        text = message(headline, _account(profile, held, slack))
        return Finding("fail", text, held, allowed, fault=fault)
    if total - unbudgeted > allowed and (lost := _lost_set_aside(case, slack)) > slack:
        headline = (
            f"with its graphs, {profile.name} holds {format_size(total - budget)} more than its "
            f"budget: the KV cache has taken {format_size(lost)} that the baseline left for them"
        )
        text = message(headline, [*context_changes(case), *_account(profile, held, slack)])
        return Finding("fail", text, total, allowed, needs_baseline=True)
    if held > allowed:
        cause, fix = _UNBUDGETED[max(profile.phases, key=lambda phase: phase.peak_bytes).name]
        evidence = [*_account(profile, held, slack), ("fix", fix)]
        return Finding("warn", message(f"{headline}: {cause}", evidence), held, allowed)
    text = f"held at most {format_size(held)} of its {format_size(budget)}"
    if profile.graph_bytes:
        beyond = f"{format_size(total - budget)} beyond it" if total > budget else "within it"
        text = f"{text}, and {format_size(profile.graph_bytes)} of graphs, which end {beyond}"
    return Finding("pass", text, held, allowed)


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
        return not_measured("the engine made no KV cache")
    allowed = stated + case.tolerance.of(stated)
    text = f"the KV cache takes {format_size(cache)}, and was stated as {format_size(stated)}"
    made = case.profile.phase("kv_cache")
    taken = made.end_bytes - made.start_bytes if made else 0
    # The phase also makes block tables and the like, which grow with the engine, not the cache.
    limit = stated + case.tolerance.of(max(stated, case.profile.budget_bytes or 0))
    fault = fault_of(case, "fraction", max(cache, taken) - stated, subject="the stated KV cache")
    if cache > allowed:
        return Finding("fail", text, cache, allowed, fault=fault)
    if made is None or taken <= limit:
        return Finding("pass", text, cache, allowed)
    headline = f"making the KV cache took {format_size(taken)}, for a stated {format_size(stated)}"
    text = message(headline, made_of(case.profile, made))
    return Finding("fail", text, taken, limit, fault=fault)


def _account(profile: Profile, held: int, slack: int) -> Evidence:
    budget, total = profile.budget_bytes or 0, profile.device_info.total_bytes
    yield "budget", f"{format_size(budget)}, which is {profile.fraction} of {format_size(total)}"
    parts = {
        "weights": profile.weights_bytes,
        "activation": profile.activation_bytes,
        "KV cache": profile.kv_cache_bytes or 0,
    }
    if outside := profile.outside_torch_bytes - profile.driver_bytes:
        parts["outside torch"] = outside
    if profile.unowned_bytes:
        parts["the rest of its processes"] = profile.unowned_bytes
    if (rest := held - sum(parts.values())) > 0:
        parts["other"] = rest
    shown = " + ".join(f"{name} {format_size(size)}" for name, size in parts.items())
    yield "peak", f"{format_size(held)} = {shown}"
    if profile.graph_bytes:
        aside = format_size(profile.sizing.for_graphs_bytes if profile.sizing else 0)
        yield "graphs", f"{format_size(profile.graph_bytes)} more, with {aside} set aside for them"
    if profile.driver_bytes:
        yield "driver", f"{format_size(profile.driver_bytes)} more, which only `peak` checks"
    if held > budget:
        yield "excess", f"{format_size(held - budget)} (slack {format_size(slack)})"
    for name, size in profile.sizing.engine_figures.items() if profile.sizing else ():
        if size < 0:
            yield (
                "cause",
                f"the engine's figure for {name} is {format_size(size)}, so it took more KV cache",
            )
    if profile.phases:
        highest = max(profile.phases, key=lambda phase: phase.peak_bytes)
        if profile.unowned_bytes < held - budget or held <= budget:
            yield "when", PHASES[highest.name]
            yield from made_of(profile, highest)
    for call in profile.calls if profile.unowned_bytes else ():
        name = max(call.places, key=call.places.__getitem__, default="")
        if call.name == REST_OF_PROCESS and (place := (profile.places or {}).get(name)):
            holder = f", held by {place.holder}" if place.holder else ""
            yield "the rest", f"{format_size(call.places[name])} from {place.line}{holder}"


def neighbour(case: Case) -> Finding:
    sizing = case.profile.sizing
    if sizing is None:
        return not_measured("the instance did not size a KV cache from a profile run")
    if not case.profile.first_test:
        return JUDGED_EARLIER
    slack = case.tolerance.of(sizing.own_bytes)
    allowed = sizing.own_bytes + slack
    excess = sizing.charged_bytes - sizing.own_bytes
    others = max(sizing.others_before_bytes, sizing.others_after_bytes)
    summary = (
        f"charged itself {format_size(sizing.charged_bytes)} "
        f"and holds {format_size(sizing.own_bytes)}"
    )
    if abs(sizing.others_after_bytes - sizing.others_before_bytes) > slack:
        headline = "others' use of the device changed during start-up, which skews the KV cache"
        advice = ("fix", "start instances one at a time, on a device that no stranger is using")
        text = message(headline, [*sizing_lines(sizing), advice])
        return Finding("warn", text, sizing.charged_bytes, allowed)
    if excess <= slack:
        return Finding("pass", summary, sizing.charged_bytes, allowed)
    # A reading of the whole device has this process's own context in it too.
    on_device = others + case.profile.driver_bytes
    if others <= slack or excess > on_device + max(slack, case.tolerance.of(others)):
        text = f"{summary}; others' {format_size(others)} does not explain the difference"
        return Finding("pass", text, sizing.charged_bytes)
    headline = f"{case.profile.name} charged itself {format_size(excess)} of its neighbours' memory"
    evidence = [
        *sizing_lines(sizing),
        ("when", "sizing the KV cache, after the profile run"),
        *([("where", sizing.line)] if sizing.line else []),
        *([("stopped", case.profile.raised)] if case.profile.raised else []),
        ("fix", "count only what changed since this instance's own first snapshot"),
    ]
    fault = fault_of(case, "neighbour", excess)
    return Finding("fail", message(headline, evidence), sizing.charged_bytes, allowed, fault=fault)


def profile_covers_run(case: Case) -> Finding:
    profile = case.profile
    profile_run = profile.phase("profile_run")
    # A warm-up after the engine's own is the requests that a shared fixture made.
    serving = [phase for phase in profile.phases if phase.name == "warm_up"][1:]
    serving += [phase for phase in profile.phases if phase.name == "requests"]
    requests = max(serving, key=lambda phase: phase.peak_bytes, default=None)
    if profile_run is None:
        return not_measured("the instance has no profile run")
    if requests is None:
        return not_measured("the test made no request")
    profiled = peak_less_kv_cache(profile, profile_run)
    used = peak_less_kv_cache(profile, requests) - profile.graph_bytes
    captured = sum(p.end_bytes - p.start_bytes for p in profile.phases if p.name == "graph_capture")
    set_aside = profile.sizing.for_graphs_bytes if profile.sizing else 0
    allowed = profiled + case.tolerance.of(profiled) + min(max(captured, 0), set_aside)
    compared = f"requests peaked at {format_size(used)}, the profile run at {format_size(profiled)}"
    if used <= allowed:
        return Finding("pass", compared, used, allowed)
    headline = f"requests need {format_size(used - profiled)} that the profile run did not see"
    fix = "make the profile run reach that line, with the largest input allowed"
    kept = {p.name: sum(group.total_bytes for group in p.kept) for p in profile.phases if p.kept}
    if kept and sum(kept.values()) >= used - allowed:
        when = max(kept, key=kept.__getitem__)
        size = format_size(kept[when])
        headline = f"{profile.name} keeps {size} {PHASES[when]} that the profile run did not see"
        fix = "free it or share it, or set it aside before the KV cache is sized"
    evidence = [
        ("peaks", f"{compared}, KV cache aside"),
        *made_of(profile, requests),
        ("fix", fix),
    ]
    fault = fault_of(case, "profile_covers_run", used - profiled, requests.largest[:1])
    return Finding("fail", message(headline, evidence), used, allowed, fault=fault)
