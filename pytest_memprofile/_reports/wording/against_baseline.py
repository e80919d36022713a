"""`peak`, `load_peak`, `fragmentation`, `kv_floor` and `undercharge`."""

from dataclasses import replace

from pytest_memprofile._checks.against_baseline import (
    PARTS,
    Ceiling,
    KvBytes,
    KvTokens,
    PeakAndCall,
)
from pytest_memprofile._checks.calls import HighestCall
from pytest_memprofile._checks.case import Case, Finding
from pytest_memprofile._checks.undercharge import Undercharge
from pytest_memprofile._data.sizes import MiB, format_change, format_size
from pytest_memprofile._reports.wording.evidence import (
    CYCLE,
    PHASES,
    change_lines,
    context_changes,
    largest_in,
    sizing_lines,
)
from pytest_memprofile._reports.wording.text import Evidence, Text, describe, unheld, words

_SUBJECTS = {
    "weights_bytes": "the weights take",
    "buffers_bytes": "the buffers that start-up keeps take",
    "startup_activation_bytes": "activation in the profile run is",
    "sampler_warm_up_bytes": "the sampler's warm-up takes",
    "requests_activation_bytes": "activation during requests is",
    "requests_kept_bytes": "what requests leave in the instance takes",
    "load_overshoot_bytes": "above the weights that stay, loading briefly takes",
    "fragmentation_bytes": "above what is allocated, the allocator reserves",
}
_LABELS = {
    "weights_bytes": "weights",
    "buffers_bytes": "buffers",
    "startup_activation_bytes": "profiling",
    "sampler_warm_up_bytes": "sampler",
    "requests_activation_bytes": "requests",
    "requests_kept_bytes": "retained",
}


@words.register
def _ceiling(held: Ceiling, found: Finding, case: Case) -> Text:
    headline = f"{_subject(held, case)} {format_size(held.size)}"
    if held.stored is None or found.allowed is None:
        return Text(unheld(headline))
    against, moved = _against(held.stored, found.allowed, "allowed"), abs(held.size - held.stored)
    if held.is_unproven_gain:
        unproven = "a gain only if requests need less too, which its limits would show"
        return Text(f"{headline}, down by {format_size(moved)}: {unproven}")
    if not found.needs_baseline:
        return Text(f"{headline} ({against})")
    listed = [*change_lines(found.changes, case.profile), *context_changes(case)]
    if found.gained:
        return Text(f"{headline}, down by {format_size(moved)} ({against})", listed)
    return Text(
        f"{headline}, up by {format_size(moved)} ({against})", [*listed, *_behind(held, case)]
    )


def _subject(held: Ceiling, case: Case) -> str:
    if held.figure == "buffers_bytes" and min(held.size, held.stored or 0) < 0:
        return "the buffers that start-up keeps, less what it frees of what loading left, take"
    aside = ", KV cache aside," if case.profile.kv_cache_bytes else ""
    return _SUBJECTS.get(held.figure, f"the peak {PHASES[held.phase]}{aside} is")


def _behind(held: Ceiling, case: Case) -> Evidence:
    """Where places are compared, the changes take the place of the largest allocations."""
    largest = largest_in(case.profile, held.phase)
    if held.figure == "fragmentation_bytes":
        yield "fix", "reuse buffers of a few sizes, or turn on expandable_segments"
    elif held.figure == "load_overshoot_bytes":
        yield from () if case.by_place else largest
        yield "fix", "convert one tensor at a time, and free each original as you go"
    elif case.by_place:
        yield from _parts_changed(case, but=held.figure)
        yield from (line for line in largest if line in CYCLE or line[0] == "when")
    else:
        yield from (*_change(case, "weights", "weights_bytes"), *largest)


@words.register
def _highest_call(highest: HighestCall, found: Finding, case: Case) -> Text:
    profile, size, was = case.profile, highest.call.peak_bytes, highest.stored
    name = highest.call.name if profile.is_instance else profile.name
    subject = "outside its instances, the test" if profile.engine == "test" else name
    headline, baseline = f"{subject} takes {format_size(size)}", f"(baseline {format_size(was)})"
    if found.status == "pass":
        return Text(f"{headline} {baseline}")
    changes = change_lines(found.changes, replace(profile, kv_cache_tokens=None))
    return Text(
        f"{headline}, up by {format_size(size - was)} {baseline}",
        [*changes, *context_changes(case)],
    )


@words.register
def _peak_and_call(both: PeakAndCall, _: Finding, case: Case) -> Text:
    phases, call = describe(both.of_phases, case), describe(both.of_call, case)
    return Text(phases.headline, [*phases.evidence, ("also", call.headline), *call.evidence])


@words.register
def _kv_bytes(cache: KvBytes, found: Finding, case: Case) -> Text:
    stored, size = cache.stored, format_size(cache.size)
    if stored is None or (before := stored.kv_cache_bytes) is None:
        return Text(unheld(f"the KV cache is {size}"))
    against = _against(before, cache.floor, "floor")
    if found.status == "pass":
        return Text(f"the KV cache is {size} ({against})")
    evidence = list(_change(case, "budget", "budget_bytes"))
    if stored.kv_cache_tokens and (tokens := case.figures.kv_cache_tokens) is not None:
        evidence.append(("tokens", f"{stored.kv_cache_tokens:,} → {tokens:,}"))
    evidence += _change(case, "weights", "weights_bytes")
    evidence += _change(case, "start-up", "startup_peak_bytes")
    evidence += [*change_lines(found.changes, case.profile), *context_changes(case)]
    return Text(
        f"the KV cache shrank by {format_size(before - cache.size)} to {size} ({against})", evidence
    )


@words.register
def _kv_tokens(cache: KvTokens, _: Finding, case: Case) -> Text:
    tokens, before = cache.tokens, cache.stored_tokens
    headline = (
        f"the KV cache holds {before - tokens:,} fewer tokens: {tokens:,} in "
        f"{format_size(cache.size)} (baseline {before:,}, floor {cache.floor:,})"
    )
    largest = made.largest[:1] if (made := case.profile.phase("kv_cache")) else ()
    was, now = cache.stored_size / before, cache.size / max(tokens, 1)
    evidence = [
        ("per token", f"{format_size(was)} → {format_size(now)}"),
        *(("cache", f"allocated at {kept.line}") for kept in largest if kept.line),
        *context_changes(case),
        ("fix", "look at the cache's dtype, its page size and its padding"),
    ]
    return Text(headline, evidence)


@words.register
def _undercharge(gap: Undercharge, found: Finding, case: Case) -> Text:
    text = f"{case.profile.name} holds {format_size(gap.size)} that it did not charge itself"
    if found.status == "pass":
        return Text(f"{text} (baseline {format_size(gap.stored)})")
    now, was = map(format_size, (gap.figure_bytes, gap.stored_figure_bytes))
    fix = "allocate it where the engine measures that figure; the KV cache has taken its room"
    evidence = [
        ("figure", f"the engine's figure for {gap.figure} is {now} too low, where it was {was}"),
        *change_lines(gap.changes, case.profile),
        *sizing_lines(gap.sizing),
        *([("where", gap.sizing.line)] if gap.sizing.line else []),
        *context_changes(case),
        ("fix", fix),
    ]
    return Text(f"{text}, {format_size(gap.size - gap.stored)} more than in its baseline", evidence)


def _against(stored: int, limit: int, label: str) -> str:
    """A limit that would round to the baseline is given as its difference from that."""
    is_alike = limit != stored and format_size(limit) == format_size(stored)
    shown = format_change(limit - stored) if is_alike else format_size(limit)
    return f"baseline {format_size(stored)}, {label} {shown}"


def _parts_changed(case: Case, *, but: str) -> Evidence:
    for figure, phase in PARTS.items():
        if figure != but and (case.profile.first_test or phase == "requests"):
            yield from _change(case, _LABELS[figure], figure, at_least=MiB)


def _change(case: Case, label: str, figure: str, *, at_least: int = 0) -> Evidence:
    before, now = getattr(case.baseline, figure, None), getattr(case.figures, figure)
    if before is None or now is None or abs(now - before) < at_least:
        return []
    if not at_least and format_size(before) == format_size(now):
        return []
    return [(label, f"{format_size(before)} → {format_size(now)} ({format_change(now - before)})")]
