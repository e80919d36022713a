"""Default tolerances. docs/checks.md gives the reason for each."""

from dataclasses import replace
from typing import Any

from pytest_memprofile._data.figures import MEAN, Figures
from pytest_memprofile._data.policy import Policy, Tolerance
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.sizes import KiB, MiB

# On a virtual device, then on hardware.
DEFAULTS = {
    "layer_growth": (Tolerance(16 * KiB, 0.01), Tolerance(16 * KiB, 0.01)),
    "neighbour": (Tolerance(1 * MiB, 0.01), Tolerance(150 * MiB, 0.02)),
    "fraction": (Tolerance(0, 0.01), Tolerance(150 * MiB, 0.02)),
    "peak": (Tolerance(1 * MiB, 0.02), Tolerance(64 * MiB, 0.02)),
    "kv_floor": (Tolerance(1 * MiB, 0.02), Tolerance(64 * MiB, 0.02)),
    "load_peak": (Tolerance(1 * MiB, 0.02), Tolerance(64 * MiB, 0.02)),
    "fragmentation": (Tolerance(150 * MiB, 0.10), Tolerance(150 * MiB, 0.10)),
    "profile_covers_run": (Tolerance(4 * MiB, 0.02), Tolerance(150 * MiB, 0.02)),
    "request_leak": (Tolerance(16 * KiB), Tolerance(16 * KiB)),
    "teardown": (Tolerance(8 * MiB, 0.05), Tolerance(150 * MiB, 0.05)),
    "sleep": (Tolerance(4 * MiB, 0.05), Tolerance(150 * MiB, 0.05)),
    "stray_device": (Tolerance(), Tolerance()),
}


def tolerance(check: str, profile: Profile, policy: Policy) -> Tolerance:
    virtual, hardware = DEFAULTS[check]
    default = hardware if profile.device_info.mode == "hardware" else virtual
    return policy.tolerances.get(check, default)


def settle(stored: Figures | None, measured: Figures, profile: Profile, policy: Policy) -> Figures:
    """The entry to store. A figure within tolerance keeps its value, so noise makes no diff."""
    if stored is None:
        return measured

    def steady(check: str, old: int | None, new: int | None, reference: int | None) -> int | None:
        if old is None or new is None:
            return new
        allowed = tolerance(check, profile, policy).of(old if reference is None else reference)
        return old if abs(new - old) <= allowed else new

    def steady_stack(phase: str, path: str) -> dict[str, int | None]:
        typical, mean = (
            steady("layer_growth", read(stored, phase, path), read(measured, phase, path), None)
            for read in (Figures.growth, Figures.mean_growth)
        )
        return {path: typical} if mean == typical else {path: typical, path + MEAN: mean}

    beside_cache = (stored.budget_bytes or 0) - (stored.kv_cache_bytes or 0)
    rules = {
        "weights_bytes": ("peak", None),
        "load_overshoot_bytes": ("load_peak", stored.weights_bytes),
        "startup_peak_bytes": ("peak", None),
        "requests_peak_bytes": ("peak", None),
        "budget_bytes": ("kv_floor", beside_cache),
        "kv_cache_bytes": ("kv_floor", beside_cache),
        "fragmentation_bytes": ("fragmentation", None),
    }
    changes: dict[str, Any] = {
        name: steady(check, getattr(stored, name), getattr(measured, name), reference)
        for name, (check, reference) in rules.items()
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
    settled = replace(stored, **changes)
    return stored if settled == stored else replace(settled, context=measured.context)
