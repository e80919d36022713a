"""What each instance gained and lost against its baseline."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pytest_memprofile._data.figures import Figures, figures_of
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.report import TestRecord
from pytest_memprofile._data.sizes import KiB, format_change

DIFFERENCES = {
    "weights": "weights_bytes",
    "buffers": "buffers_bytes",
    "loading": "load_overshoot_bytes",
    "start-up peak": "startup_peak_bytes",
    "requests' peak": "requests_peak_bytes",
    "kept by requests": "requests_kept_bytes",
    "KV cache": "kv_cache_bytes",
    "KV tokens": "kv_cache_tokens",
}
AT_LIMITS = "a step at its limits"
_NEGLIGIBLE = 256 * KiB


@dataclass(frozen=True)
class Difference:
    record: TestRecord
    profile: Profile
    cells: dict[str, str]  # by column; only those that changed
    largest: str | None  # the place that changed most


def differences(records: Iterable[TestRecord]) -> list[Difference]:
    return [
        Difference(record, profile, cells, _largest_change(record, profile))
        for record in records
        for profile in record.instances
        if profile.key in record.baselines and not profile.raised and not profile.errors
        if (cells := dict(_cells(record.baselines[profile.key], figures_of(profile))))
    ]


def _cells(stored: Figures, now: Figures) -> Iterator[tuple[str, str]]:
    for column, figure in DIFFERENCES.items():
        before, after = getattr(stored, figure), getattr(now, figure)
        if before is None or after is None or before == after:
            continue
        if figure == "kv_cache_tokens":
            yield column, f"{after - before:+,}"
        elif abs(after - before) >= _NEGLIGIBLE:
            yield column, format_change(after - before)
    yield from _steps_cell(stored, now)


def _steps_cell(stored: Figures, now: Figures) -> Iterator[tuple[str, str]]:
    before, after = stored.limits or {}, now.limits or {}
    changes = [sum(after[n].values()) - sum(before[n].values()) for n in before if n in after]
    rise, fall = max(changes, default=0), min(changes, default=0)
    if abs(change := rise if rise >= _NEGLIGIBLE else fall) >= _NEGLIGIBLE:
        yield AT_LIMITS, format_change(change)


def _largest_change(record: TestRecord, profile: Profile) -> str | None:
    own = [v for v in record.verdicts if v.instance_key == profile.key and v.changes]
    firsts = [v.changes[0] for v in own if v.fails] or [v.changes[0] for v in own]
    largest = max(firsts, key=lambda change: abs(change.change_bytes), default=None)
    return str(largest.line or largest.name) if largest and largest.kind != "net" else None
