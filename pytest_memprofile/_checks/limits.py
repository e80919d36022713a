"""Default tolerances. docs/checks.md gives the reason for each."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from pytest_memprofile._checks.case import Case
from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.figures import ANY_PEAK, HELD_AS_SUMS, MEAN, TABLES, Figures
from pytest_memprofile._data.host import steady_host
from pytest_memprofile._data.places import Sizes
from pytest_memprofile._data.policy import Policy, Tolerance
from pytest_memprofile._data.profile import Profile, Retained
from pytest_memprofile._data.rates import steady_rates
from pytest_memprofile._data.sections import Sections, abridged, added
from pytest_memprofile._data.sizes import KiB, MiB
from pytest_memprofile._data.steps import ASLEEP, abridged_steps

# On a virtual device, then on hardware.
DEFAULTS = {
    "layer_growth": (Tolerance(16 * KiB, 0.01), Tolerance(16 * KiB, 0.01)),
    "neighbour": (Tolerance(1 * MiB, 0.01), Tolerance(150 * MiB, 0.02)),
    "fraction": (Tolerance(0, 0.01), Tolerance(150 * MiB, 0.02)),
    "peak": (Tolerance(1 * MiB), Tolerance(64 * MiB, 0.02)),
    "step_peak": (Tolerance(1 * MiB), Tolerance(64 * MiB, 0.02)),
    "worst_request": (Tolerance(0, 0.01), Tolerance(150 * MiB, 0.02)),
    "kv_leak": (Tolerance(), Tolerance()),
    "undercharge": (Tolerance(40 * MiB), Tolerance(150 * MiB, 0.02)),
    "kv_floor": (Tolerance(1 * MiB), Tolerance(64 * MiB, 0.02)),
    "load_peak": (Tolerance(1 * MiB), Tolerance(64 * MiB, 0.02)),
    "fragmentation": (Tolerance(150 * MiB, 0.10), Tolerance(150 * MiB, 0.10)),
    "profile_covers_run": (Tolerance(4 * MiB, 0.02), Tolerance(150 * MiB, 0.02)),
    "request_leak": (Tolerance(16 * KiB), Tolerance(16 * KiB)),
    "host": (Tolerance(512 * KiB), Tolerance(512 * KiB)),
    "teardown": (Tolerance(8 * MiB, 0.05), Tolerance(150 * MiB, 0.05)),
    "sleep": (Tolerance(4 * MiB, 0.05), Tolerance(150 * MiB, 0.05)),
    "headroom": (Tolerance(150 * MiB), Tolerance(150 * MiB, 0.02)),
    "out_of_memory": (Tolerance(1 * MiB), Tolerance(64 * MiB, 0.02)),
    "stray_device": (Tolerance(), Tolerance()),
}

# For each stored figure: the check that holds it, and the figure that a share is of.
_HELD_BY = {
    "weights_bytes": ("peak", "startup_peak_bytes"),
    "buffers_bytes": ("peak", "startup_peak_bytes"),
    "startup_activation_bytes": ("peak", "startup_peak_bytes"),
    "startup_peak_bytes": ("peak", "startup_peak_bytes"),
    "sampler_warm_up_bytes": ("peak", "startup_peak_bytes"),
    "requests_activation_bytes": ("peak", "requests_peak_bytes"),
    "requests_kept_bytes": ("peak", "requests_peak_bytes"),
    "requests_peak_bytes": ("peak", "requests_peak_bytes"),
    "load_overshoot_bytes": ("load_peak", "weights_bytes"),
    "budget_bytes": ("kv_floor", "budget_bytes"),
    "kv_cache_bytes": ("kv_floor", "budget_bytes"),
    "fragmentation_bytes": ("fragmentation", "fragmentation_bytes"),
    "sleep_left_bytes": ("sleep", "sleep_left_bytes"),
    "refused_bytes": ("out_of_memory", "refused_bytes"),
}


def tolerance(check: str, profile: Profile, policy: Policy) -> Tolerance:
    virtual, hardware = DEFAULTS[check]
    default = hardware if profile.device_info.mode == "hardware" else virtual
    return policy.tolerances.get(check, default)


def allowance(figure: str, stored: Figures, profile: Profile, policy: Policy) -> int:
    """How far a stored figure may move: its tolerance, and what is not the code's doing."""
    check, whole = _HELD_BY[figure]
    explained = stored.explained.get(figure, 0)
    if check in ("peak", "kv_floor", "load_peak"):
        explained += stored.explained.get(ANY_PEAK, 0)
    if whole == "requests_peak_bytes" and figure != "requests_kept_bytes":
        # How far calls overlap is chance. Each of them is held by itself.
        highest = max((call.peak_bytes for call in profile.calls), default=0)
        explained += (profile.calling_threads - 1) * highest
    return _tolerated(figure, stored, profile, policy) + explained


def _tolerated(figure: str, stored: Figures, profile: Profile, policy: Policy) -> int:
    """A part of a peak may move as far as that peak."""
    check, whole = _HELD_BY[figure]
    if whole == "startup_peak_bytes" and stored.startup_peak_bytes is None:  # a watched module
        whole = "requests_peak_bytes"
    reference = getattr(stored, whole) or 0
    if check == "kv_floor":
        cache = stored.kv_cache_bytes or 0
        reference = (stored.budget_bytes or cache) - cache
    if check == "out_of_memory" and not reference:
        return 0  # a first refusal is news, however small
    if check in policy.tolerances or check in ("fragmentation", "sleep", "out_of_memory"):
        return tolerance(check, profile, policy).of(reference)
    # Weights are the same in every run, so they bring no noise.
    if check == "load_peak":
        reference = stored.load_overshoot_bytes or 0
    else:
        reference = max(reference - stored.weights_bytes, 0)
    slack = tolerance(check, profile, policy).of(reference)
    if check == "kv_floor" and profile.kv_cache_blocks:  # one byte more can cost a whole block
        slack += -(-(profile.kv_cache_bytes or 0) // profile.kv_cache_blocks)
    return slack


def step_allowance(section: str, stored: int, profile: Profile, policy: Policy) -> int:
    return tolerance("sleep" if section == ASLEEP else "step_peak", profile, policy).of(stored)


def table_allowance(table: str, stored: int, profile: Profile, policy: Policy) -> int:
    check = TABLES[table]
    if check != "teardown":
        return tolerance(check, profile, policy).of(stored)
    if check in policy.tolerances:
        return policy.tolerances[check].of(profile.weights_bytes)
    return tolerance("peak", profile, Policy()).of(stored)  # its own is for the first recording


def call_allowance(stored: int, profile: Profile, policy: Policy) -> int:
    """A share that the user has set for `peak` includes the weights."""
    weights = profile.weights_bytes if "peak" in policy.tolerances else 0
    return tolerance("peak", profile, policy).of(stored + weights)


def fault_of(
    case: Case, check: str, size: int, kept: Iterable[Retained] = (), subject: str = ""
) -> Fault:
    """Once known, it may grow as far as a peak may. A rate has its own check's tolerance."""
    profile, is_rate = case.profile, check in ("layer_growth", "request_leak")
    slack = tolerance(check if is_rate else "peak", profile, case.policy).of(size)
    if check == "worst_request":  # it moves with the engine's arithmetic; `step_peak` is exact
        slack = tolerance("undercharge", profile, case.policy).of(size)
    if (
        check in ("fraction", "worst_request") and profile.kv_cache_blocks
    ):  # the cache is whole blocks
        slack += (profile.kv_cache_bytes or 0) // profile.kv_cache_blocks
    if case.baseline and check in ("fraction", "worst_request", "profile_covers_run", "teardown"):
        slack += case.baseline.explained.get(ANY_PEAK, 0)
    places = (
        {group.place.name if group.place else re.sub(r":\d+", "", group.line): group.total_bytes}
        for group in kept
        if group.line
    )
    return Fault(
        check=check, subject=subject, size_bytes=size, places=added(*places), tolerance_bytes=slack
    )


def token_allowance(stored: Figures, profile: Profile, policy: Policy) -> int:
    """The tokens that the KV cache's allowance in bytes held."""
    slack = allowance("kv_cache_bytes", stored, profile, policy)
    return -(-slack * (stored.kv_cache_tokens or 0) // (stored.kv_cache_bytes or 1))


def figures_to_store(
    stored: Figures | None, measured: Figures, profile: Profile, policy: Policy
) -> Figures:
    """The entry to store. A figure within tolerance keeps its value, so noise makes no diff."""
    if measured.places is not None:
        measured = replace(measured, places=abridged(measured.places))
    if measured.limits is not None:
        measured = replace(measured, limits=abridged_steps(measured.limits))
    measured = replace(measured, calls=abridged_steps(measured.calls))
    if stored is None or (stored.places is None) != (measured.places is None):
        return measured

    def steady(old: int | None, new: int | None, allowed: int) -> int | None:
        return old if old is not None and new is not None and abs(new - old) <= allowed else new

    def steady_stack(phase: str, path: str) -> dict[str, int | None]:
        growth = tolerance("layer_growth", profile, policy)
        typical, mean = (
            steady(old, new, growth.of(old or 0))
            for old, new in (
                (stored.growth(phase, path), measured.growth(phase, path)),
                (stored.mean_growth(phase, path), measured.mean_growth(phase, path)),
            )
        )
        return {path: typical} if mean == typical else {path: typical, path + MEAN: mean}

    allowances = {name: allowance(name, stored, profile, policy) for name in _HELD_BY}
    allowances["kv_cache_tokens"] = token_allowance(stored, profile, policy)
    changes: dict[str, Any] = {
        name: steady(getattr(stored, name), getattr(measured, name), allowed)
        for name, allowed in allowances.items()
    }
    changes["growth_bytes_per_layer"] = {
        phase: {
            name: growth
            for path in stacks
            if not path.endswith(MEAN)
            for name, growth in steady_stack(phase, path).items()
        }
        for phase, stacks in measured.growth_bytes_per_layer.items()
    }
    changes["request_count"] = measured.request_count
    changes["limits"] = _steady_steps(stored.limits, measured.limits, profile, policy)
    changes["calls"] = _steady_sections(
        stored.calls, measured.calls, lambda _, old: call_allowance(old, profile, policy)
    )
    for name in TABLES:
        old, new = getattr(stored, name), getattr(measured, name)
        changes[name] = (
            new if None in (old, new) else _steady_table(name, old, new, profile, policy)
        )
    if stored.rates is not None:
        changes["rates"] = steady_rates(stored.rates, profile)
    if stored.host is not None and measured.host is not None:
        changes["host"] = steady_host(stored.host, profile, tolerance("host", profile, policy))
    updated = replace(stored, **changes)
    if updated == stored:
        return stored
    return replace(updated, context=measured.context, places=measured.places)


def _steady_steps(
    stored: Sections | None, measured: Sections | None, profile: Profile, policy: Policy
) -> Sections | None:
    if profile.workload is None or profile.workload.state == "due":
        return stored  # this run was not to measure them
    if stored is None or measured is None:
        return measured
    return _steady_sections(
        stored, measured, lambda section, old: step_allowance(section, old, profile, policy)
    )


def _steady_table(name: str, old: Sizes, new: Sizes, profile: Profile, policy: Policy) -> Sizes:
    def is_steady(before: int, now: int) -> bool:
        return abs(now - before) <= table_allowance(name, before, profile, policy)

    if name in HELD_AS_SUMS:
        return old if is_steady(sum(old.values()), sum(new.values())) else new
    return {key: old[key] if key in old and is_steady(old[key], n) else n for key, n in new.items()}


def _steady_sections(
    stored: Sections, measured: Sections, allowed: Callable[[str, int], int]
) -> Sections:
    def is_steady(section: str) -> bool:
        old, new = (sum(each[section].values()) for each in (stored, measured))
        return abs(new - old) <= allowed(section, old)

    return {
        n: stored[n] if n in stored and is_steady(n) else sizes for n, sizes in measured.items()
    }
