"""The figures of a profile that a baseline stores."""

from dataclasses import dataclass, field, replace

from pytest_memprofile._data.profile import SERVING, Phase, Profile

# Keys of `context` that the gate itself reads.
COUNTING = "counting"  # absent from the first release's entries, which counted less
SHARED = "shared"  # the fixture that started a shared instance, and which of its instances this is
THREADS = "threads"  # torch's, where CPU kernels stand in for the device's

# Follows a stack's path to name its mean growth, which is stored where it is not the typical one.
MEAN = " (mean)"


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Start-up and requests are apart, since a shared engine's first test is not always one test.

    Peaks leave out the KV cache: with it, an engine's total is constant by design.
    """

    weights_bytes: int = 0
    load_overshoot_bytes: int | None = None
    startup_peak_bytes: int | None = None
    requests_peak_bytes: int | None = None
    budget_bytes: int | None = None
    kv_cache_bytes: int | None = None
    fragmentation_bytes: int | None = None
    growth_bytes_per_layer: dict[str, dict[str, int]] = field(default_factory=dict)  # phase, path
    context: dict[str, str] = field(default_factory=dict)

    def growth(self, phase: str, path: str) -> int | None:
        return self.growth_bytes_per_layer.get(phase, {}).get(path)

    def mean_growth(self, phase: str, path: str) -> int | None:
        mean = self.growth(phase, path + MEAN)
        return self.growth(phase, path) if mean is None else mean

    def start_up(self) -> "Figures":
        """The figures that all tests of a shared instance have in common."""
        growth = {p: stacks for p, stacks in self.growth_bytes_per_layer.items() if p != "requests"}
        return replace(self, requests_peak_bytes=None, growth_bytes_per_layer=growth, context={})


def peak_less_kv_cache(profile: Profile, phase: Phase) -> int:
    is_early = phase.name in ("init", "load", "profile_run", "graph_estimate")
    cache = phase.kv_cache_bytes
    if cache is None:
        cache = 0 if is_early else profile.kv_cache_bytes or 0
    graphs = 0 if is_early or phase.name == "kv_cache" else profile.graph_bytes
    return phase.peak_bytes - cache + graphs + profile.outside_torch_bytes


def startup_peak_phase(profile: Profile) -> Phase | None:
    # What loading needs above the weights has a figure of its own.
    # The graphs' trial and the sampler's warm-up would hide a rise in all the rest.
    names = ("profile_run", "kv_cache", "graph_capture", "warm_up")
    phases = [phase for phase in profile.phases if phase.name in names]
    return max(phases, key=lambda phase: peak_less_kv_cache(profile, phase), default=None)


def serving_peak_phase(profile: Profile) -> Phase | None:
    """The phase that `requests_peak_bytes` is from: the highest after start-up."""
    phases = [phase for name in SERVING for phase in profile.phases if phase.name == name]
    return max(phases, key=lambda phase: peak_less_kv_cache(profile, phase), default=None)


def figures_of(profile: Profile) -> Figures:
    load, requests = profile.phase("load"), serving_peak_phase(profile)
    startup_peak = None
    if highest := startup_peak_phase(profile):
        startup_peak = peak_less_kv_cache(profile, highest)
    elif load:
        startup_peak = load.end_bytes + profile.outside_torch_bytes
    growth: dict[str, dict[str, int]] = {}
    for stack in profile.stacks:
        growth.setdefault(stack.phase, {})[stack.path] = stack.growth_bytes_per_layer
        if (mean := stack.mean_growth_bytes_per_layer) not in (None, stack.growth_bytes_per_layer):
            growth[stack.phase][stack.path + MEAN] = mean or 0
    return Figures(
        weights_bytes=profile.weights_bytes,
        load_overshoot_bytes=load.peak_bytes - load.end_bytes if load else None,
        startup_peak_bytes=startup_peak,
        requests_peak_bytes=peak_less_kv_cache(profile, requests) if requests else None,
        budget_bytes=profile.budget_bytes,
        kv_cache_bytes=profile.kv_cache_bytes,
        fragmentation_bytes=profile.fragmentation_bytes,
        growth_bytes_per_layer=growth,
        context=profile.context,
    )
