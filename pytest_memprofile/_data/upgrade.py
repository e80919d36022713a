"""Reads the entries of earlier formats as today's. No check knows which release wrote an entry.

Format 2 only lacks some figures. Format 1 also measured some differently, and only the run can say
what such a figure left out, so an entry is upgraded beside its instance's profile. Files keep the
entry as it was until an update replaces it.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from pytest_memprofile._data.figures import (
    ANY_PEAK,
    SIZES,
    TABLES,
    Figures,
    figures_of,
    peak_less_kv_cache,
    startup_peak_phase,
)
from pytest_memprofile._data.names import number_in
from pytest_memprofile._data.places import Sizes
from pytest_memprofile._data.profile import BACKWARD, Profile, name_and_rank, nominal_size
from pytest_memprofile._data.report import REPORT_FORMAT, Report
from pytest_memprofile._data.sections import added, growth_of
from pytest_memprofile._data.sizes import MiB

_HOLDS_NOTHING = Figures(refused_bytes=0, left={}, places={})
_NEVER_MEASURED = Figures(not_yet_recorded=("calls",), places={})


def is_format_1(entry: Figures) -> bool:
    """By the entry, since an update of one test leaves the others of its file as they are."""
    return entry.places is None


def is_older(entry: Figures) -> bool:
    """Of format 1 or 2."""
    return entry.refused_bytes is None


def without_retired_keys(context: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in context.items() if key != "counting"}


def device_of(label: str, entry: Figures) -> str:
    """Older formats name a card by its size to the nearest GiB. Under an NVIDIA preset's name,
    they hold figures of the generic device."""
    if card := re.fullmatch(r"(.+) (\d{1,9}) GiB \(real device\)", label):
        return f"{card[1]} {nominal_size(int(card[2]))} GiB (real device)"
    was_generic = label.startswith("NVIDIA ") and label.endswith(("(dry run)", "(virtual device)"))
    return f"generic {label}" if was_generic and is_older(entry) else label


def with_todays_devices(report: Report) -> Report:
    def relabelled(profile: Profile) -> Profile:
        return replace(profile, device=device_of(profile.device, Figures()))

    if report.format >= REPORT_FORMAT:
        return report
    tests = (replace(t, instances=tuple(map(relabelled, t.instances))) for t in report.tests)
    return replace(report, tests=tuple(tests))


def upgraded(entries: Mapping[str, Figures], profiles: Iterable[Profile]) -> dict[str, Figures]:
    """The entries of these profiles, by `Profile.key`."""
    found: dict[str, Figures] = {}
    # Data-parallel replicas share an entry, so one that got requests must have the last word.
    for profile in sorted(profiles, key=lambda p: p.phase("requests") is not None):
        if profile.key in entries:
            found[profile.key] = _upgraded(entries[profile.key], profile)
        elif entries and not profile.is_instance:  # it has no entry while it holds nothing
            is_too_old = all(map(is_older, entries.values()))
            found[profile.key] = _NEVER_MEASURED if is_too_old else _HOLDS_NOTHING
    return found


def _upgraded(entry: Figures, profile: Profile) -> Figures:
    now = figures_of(profile)
    if not is_older(entry) or is_format_1(now):
        return entry
    later = ("sampler_warm_up_bytes", "refused_bytes", "calls", *TABLES)
    lacking = [name for name in later if _has(now, name) and not _has(entry, name)]
    entry = replace(entry, explained=_newly_counted(entry, profile))
    if not is_format_1(entry):
        return replace(entry, not_yet_recorded=tuple(lacking))
    for step in (_with_unregistered, _without_unseen_requests, _with_set_up_apart):
        entry = step(entry, profile)
    lacking += (
        name
        for name in (*SIZES, "kv_cache_tokens")
        if name not in later and _has(now, name) and not _has(entry, name)
    )
    lacking += ["unregistered_bytes"] if profile.unregistered_bytes else []
    lacking += (
        growth_of(path, phase)
        for phase, stacks in now.growth_bytes_per_layer.items()
        for path in stacks
        if entry.growth(phase, path) is None
    )
    return replace(entry, not_yet_recorded=tuple(lacking))


def _newly_counted(entry: Figures, profile: Profile) -> Sizes:
    """The most by which work that the entry's release did not see can have raised a figure."""
    unseen = [
        # The gradients stay, and are no larger than the weights.
        call.peak_bytes + (profile.weights_bytes if call.name == BACKWARD else 0)
        for call in profile.calls
        if call.name == BACKWARD or (is_format_1(entry) and not call.is_direct)
    ]
    figures = ("requests_peak_bytes", "requests_activation_bytes", "requests_kept_bytes")
    adopted = profile.unregistered_bytes if profile.engine == "factory" else 0
    workspace = profile.workspaces.largest_bytes if profile.workspaces else 0
    loading = ("load_overshoot_bytes", "startup_peak_bytes")
    return added(
        dict.fromkeys(figures, max(unseen, default=0)),
        dict.fromkeys(loading, profile.loader.rise_bytes if profile.loader else 0),
        {ANY_PEAK: adopted},
        # The virtual NPU gave every operator none.
        dict.fromkeys((ANY_PEAK, "fragmentation_bytes"), workspace),
    )


def _has(figures: Figures, name: str) -> bool:
    return bool(getattr(figures, name) != getattr(Figures(), name))


def _with_unregistered(entry: Figures, profile: Profile) -> Figures:
    """Of a watched module, format 1 counted only the parameters and buffers."""
    more = profile.unregistered_bytes if profile.engine == "watch" else 0
    peak = entry.requests_peak_bytes
    return replace(
        entry,
        weights_bytes=entry.weights_bytes + more,
        requests_peak_bytes=None if peak is None else peak + more,
    )


def _without_unseen_requests(entry: Figures, profile: Profile) -> Figures:
    """Format 1 saw a generator or a coroutine being made, and nothing of its work."""
    activation = (entry.requests_peak_bytes or 0) - (entry.startup_peak_bytes or 0)
    is_unseen = profile.indirect_work and activation < MiB
    return replace(entry, requests_peak_bytes=None) if is_unseen else entry


def _with_set_up_apart(entry: Figures, profile: Profile) -> Figures:
    """Format 1 counted a shared fixture's requests with its first test's. They are warm-up now."""
    warm_ups = [phase for phase in profile.phases if phase.name == "warm_up"]
    set_up = warm_ups[1:] if profile.engine == "vllm" else warm_ups  # vLLM has one of its own
    if not set_up:
        return entry
    own, peak = profile.phase("requests"), entry.requests_peak_bytes
    # The stored peak is the fixture's if the test's own requests come nowhere near it.
    idle = entry.weights_bytes
    is_fixtures = peak is not None and (
        own is None or 2 * (peak_less_kv_cache(profile, own) - idle) < peak - idle
    )
    start_up = entry.startup_peak_bytes
    if startup_peak_phase(profile) in set_up:
        start_up = max(start_up or 0, peak or 0) if is_fixtures else None
    ran = {(stack.phase, stack.path) for stack in profile.stacks}
    growth = {phase: dict(stacks) for phase, stacks in entry.growth_bytes_per_layer.items()}
    for path in list(growth.get("requests", ())):
        if ("warm_up", path) in ran and ("requests", path) not in ran:
            growth.setdefault("warm_up", {})[path] = growth["requests"].pop(path)
    return replace(
        entry,
        startup_peak_bytes=start_up,
        requests_peak_bytes=peak if own else None,
        growth_bytes_per_layer=growth,
    )


def are_numbered_in_run(entries: Mapping[str, Figures], names: Iterable[str]) -> bool:
    """Format 1 numbered default names within the run, as `names` are, and not within the test."""
    return sorted(entries) == sorted(names) and all(map(is_format_1, entries.values()))


def may_lack_entry(
    ranks: Iterable[Profile], stem: str, others: Iterable[tuple[str, Figures]]
) -> bool:
    """Format 1 stored a shared instance only with its first test, and with those that called it."""
    return all(p.indirect_work or not p.phase("requests") for p in ranks) and any(
        is_format_1(entry) and number_in(name_and_rank(key)[0], stem) for key, entry in others
    )
