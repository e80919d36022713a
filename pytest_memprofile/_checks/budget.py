"""`fraction`, `neighbour` and `profile_covers_run`: an engine against its own budget."""

from pytest_memprofile._checks.case import (
    JUDGED_EARLIER,
    Case,
    Evidence,
    Finding,
    message,
    not_measured,
)
from pytest_memprofile._checks.evidence import PHASES, largest_in
from pytest_memprofile._data.figures import peak_less_kv_cache
from pytest_memprofile._data.profile import Profile, Sizing
from pytest_memprofile._data.sizes import format_size


def fraction(case: Case) -> Finding:
    profile = case.profile
    if profile.stated_kv_cache_bytes is not None:
        return _stated_kv_cache(case, profile.stated_kv_cache_bytes)
    budget = profile.budget_bytes
    if budget is None:
        return not_measured("the instance was given no fraction")
    held = profile.peak_bytes - profile.graph_bytes - profile.driver_bytes
    slack = case.tolerance.of(budget)
    if held <= budget + slack:
        text = f"held at most {format_size(held)} of its {format_size(budget)}"
        return Finding("pass", text, held, budget + slack)
    headline = f"{profile.name} held {format_size(held - budget)} more than its budget"
    return Finding("fail", message(headline, _account(profile, held, slack)), held, budget + slack)


def _stated_kv_cache(case: Case, stated: int) -> Finding:
    cache = case.profile.kv_cache_bytes
    if cache is None:
        return not_measured("the engine made no KV cache")
    allowed = stated + case.tolerance.of(stated)
    text = f"the KV cache takes {format_size(cache)}, and was stated as {format_size(stated)}"
    return Finding("pass" if cache <= allowed else "fail", text, cache, allowed)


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
    if (rest := held - sum(parts.values())) > 0:
        parts["other"] = rest
    shown = " + ".join(f"{name} {format_size(size)}" for name, size in parts.items())
    yield "peak", f"{format_size(held)} = {shown}"
    if profile.graph_bytes:
        yield "graphs", f"{format_size(profile.graph_bytes)} more, which `peak` holds"
    if profile.driver_bytes:
        yield "driver", f"{format_size(profile.driver_bytes)} more, which `peak` holds"
    yield "excess", f"{format_size(held - budget)} (slack {format_size(slack)})"
    if profile.phases:
        highest = max(profile.phases, key=lambda phase: phase.peak_bytes).name
        yield "when", PHASES[highest]
        yield from largest_in(profile, highest)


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
        text = message(headline, [*_sizing_lines(sizing), advice])
        return Finding("warn", text, sizing.charged_bytes, allowed)
    if excess <= slack:
        return Finding("pass", summary, sizing.charged_bytes, allowed)
    if others <= slack or excess > others + max(slack, case.tolerance.of(others)):
        text = f"{summary}; others' {format_size(others)} does not explain the difference"
        return Finding("pass", text, sizing.charged_bytes)
    headline = f"{case.profile.name} charged itself {format_size(excess)} of its neighbours' memory"
    evidence = [
        *_sizing_lines(sizing),
        ("when", "sizing the KV cache, after the profile run"),
        *([("stopped", case.profile.raised)] if case.profile.raised else []),
        ("fix", "count only what changed since this instance's own first snapshot"),
    ]
    return Finding("fail", message(headline, evidence), sizing.charged_bytes, allowed)


def _sizing_lines(sizing: Sizing) -> Evidence:
    yield "charged", f"{format_size(sizing.charged_bytes)}, by the engine's arithmetic"
    yield "own", f"{format_size(sizing.own_bytes)}, as measured"
    before, after = format_size(sizing.others_before_bytes), format_size(sizing.others_after_bytes)
    yield "others", f"{before} before start-up, {after} after the profile run"
    if sizing.engine_figures:
        figures = sizing.engine_figures.items()
        yield "engine", ", ".join(f"{name} {format_size(size)}" for name, size in figures)


def profile_covers_run(case: Case) -> Finding:
    profile = case.profile
    rehearsal = profile.phase("profile_run")
    # A warm-up after the engine's own is the requests that a shared fixture made.
    serving = [phase for phase in profile.phases if phase.name == "warm_up"][1:]
    serving += [phase for phase in profile.phases if phase.name == "requests"]
    requests = max(serving, key=lambda phase: phase.peak_bytes, default=None)
    if rehearsal is None:
        return not_measured("the instance has no profile run")
    if requests is None:
        return not_measured("the test made no request")
    profiled = peak_less_kv_cache(profile, rehearsal)
    used = peak_less_kv_cache(profile, requests) - profile.graph_bytes
    allowed = profiled + case.tolerance.of(profiled)
    compared = f"requests peaked at {format_size(used)}, the profile run at {format_size(profiled)}"
    if used <= allowed:
        return Finding("pass", compared, used, allowed)
    headline = f"requests need {format_size(used - profiled)} that the profile run did not see"
    evidence = [
        ("peaks", f"{compared}, KV cache aside"),
        *largest_in(profile, requests.name),
        ("fix", "make the profile run reach that line, with the largest input allowed"),
    ]
    return Finding("fail", message(headline, evidence), used, allowed)
