"""`request_leak`."""

from pytest_memprofile._checks.case import Case, Finding
from pytest_memprofile._checks.request_leak import Rate, UnboundedCache
from pytest_memprofile._data.rates import CACHE, DEVICE, HOST, NATIVE, OUTSIDE_TORCH, Growth, Series
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._reports.wording.evidence import (
    CYCLE,
    context_changes,
    is_in_cycles,
    kept_lines,
    sparkline,
)
from pytest_memprofile._reports.wording.text import Text, unheld, words

_DISTINCT = "the gate's own: new lengths, seeds, schemas and media, n=2, and aborts in mid-prompt"
_SCHEMAS = "any with SamplingParams(structured_outputs=...), and a schema not sent before"


@words.register
def _unbounded(cache: UnboundedCache, _: Finding, __: Case) -> Text:
    headline = f"{cache.name} has no bound, and keeps {format_size(cache.size)} for each new schema"
    return Text(
        headline, [("request", _SCHEMAS), ("fix", "give the GrammarCompiler a cache_limit_bytes")]
    )


@words.register
def _rate(rate: Rate, found: Finding, case: Case) -> Text:
    series, growth, unit = rate.series, rate.growth, rate.series.unit
    if found.status == "pass":
        return Text(f"keeps {format_size(growth.size)} per {unit} over {series.log.count} {unit}s")
    headline, evidence = _headline(case, series, growth), _evidence(series, growth)
    if found.allowed is None:
        return Text(unheld(headline), evidence)
    allowed = f"allowed {format_size(found.allowed)}"
    if rate.stored is None:
        return Text(f"{headline} ({allowed})", evidence)
    against = f"baseline {format_size(rate.stored)}, {allowed}"
    return Text(f"{headline} ({against})", [*evidence, *context_changes(case)])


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
