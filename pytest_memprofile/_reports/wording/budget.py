"""`fraction`, `neighbour` and `profile_covers_run`."""

from pytest_memprofile._checks.budget import Budget, Charge, Coverage, StatedCache
from pytest_memprofile._checks.case import Case, Finding
from pytest_memprofile._data.profile import REST_OF_PROCESS, Profile
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._reports.wording.evidence import (
    PHASES,
    context_changes,
    made_of,
    sizing_lines,
)
from pytest_memprofile._reports.wording.text import Evidence, Text, words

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
_IGNORED = (
    "an engine that has no KV cache does not apply its fraction",
    "raise its gpu_memory_utilization, and leave it that much of the device",
)


@words.register
def _budget(use: Budget, found: Finding, case: Case) -> Text:
    profile, budget = case.profile, use.budget
    over_with_graphs = use.held + profile.graph_bytes - budget
    if found.status == "pass":
        text = f"held at most {format_size(use.held)} of its {format_size(budget)}"
        if profile.graph_bytes:
            beyond = f"{format_size(over_with_graphs)} beyond" if over_with_graphs > 0 else "within"
            text += f", and {format_size(profile.graph_bytes)} of graphs, which end {beyond} it"
        return Text(text)
    account = _account(profile, use.held, use.slack)
    if use.lost_by_graphs:
        headline = (
            f"with its graphs, {profile.name} holds {format_size(over_with_graphs)} more than its "
            f"budget: the KV cache has taken {format_size(use.lost_by_graphs)} that the baseline "
            "left for them"
        )
        return Text(headline, [*context_changes(case), *account])
    headline = f"{profile.name} held {format_size(use.held - budget)} more than its budget"
    if use.unbudgeted_in or use.ignores_fraction:
        cause, fix = _UNBUDGETED[use.unbudgeted_in] if use.unbudgeted_in else _IGNORED
        return Text(f"{headline}: {cause}", [*account, ("fix", fix)])
    return Text(headline, account)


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


@words.register
def _stated_cache(cache: StatedCache, _: Finding, case: Case) -> Text:
    size, stated = format_size(cache.size), format_size(cache.stated)
    if cache.made_in is None:
        return Text(f"the KV cache takes {size}, and was stated as {stated}")
    headline = f"making the KV cache took {size}, for a stated {stated}"
    return Text(headline, made_of(case.profile, cache.made_in))


@words.register
def _charge(charge: Charge, found: Finding, case: Case) -> Text:
    sizing, profile = charge.sizing, case.profile
    if found.status == "warn":
        headline = "others' use of the device changed during start-up, which skews the KV cache"
        advice = ("fix", "start instances one at a time, on a device that no stranger is using")
        return Text(headline, [*sizing_lines(sizing), advice])
    if found.status == "pass":
        charged, own = format_size(sizing.charged_bytes), format_size(sizing.own_bytes)
        text = f"charged itself {charged} and holds {own}"
        if (others := charge.unexplained_beside) is not None:
            text += f"; others' {format_size(others)} does not explain the difference"
        return Text(text)
    excess = format_size(sizing.charged_bytes - sizing.own_bytes)
    evidence = [
        *sizing_lines(sizing),
        ("when", "sizing the KV cache, after the profile run"),
        *([("where", sizing.line)] if sizing.line else []),
        *([("stopped", profile.raised)] if profile.raised else []),
        ("fix", "count only what changed since this instance's own first snapshot"),
    ]
    return Text(f"{profile.name} charged itself {excess} of its neighbours' memory", evidence)


@words.register
def _coverage(coverage: Coverage, found: Finding, case: Case) -> Text:
    profile, used, profiled = case.profile, coverage.used, coverage.profiled
    compared = f"requests peaked at {format_size(used)}, the profile run at {format_size(profiled)}"
    if found.status == "pass":
        return Text(compared)
    unseen = f"requests need {format_size(used - profiled)}"
    fix = "make the profile run reach that line, with the largest input allowed"
    if coverage.kept_in:
        unseen = f"{profile.name} keeps {format_size(coverage.kept)} {PHASES[coverage.kept_in]}"
        fix = "free it or share it, or set it aside before the KV cache is sized"
    evidence = [
        ("peaks", f"{compared}, KV cache aside"),
        *made_of(profile, coverage.requests),
        ("fix", fix),
    ]
    return Text(f"{unseen} that the profile run did not see", evidence)
