"""The figures of a profile that a baseline stores."""

from dataclasses import dataclass, field, fields, replace

from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.host import host_of, of_instance
from pytest_memprofile._data.places import OTHER, Sizes
from pytest_memprofile._data.profile import (
    REST_OF_START_UP,
    SERVING,
    START_UP_PEAKS,
    Call,
    Phase,
    Profile,
)
from pytest_memprofile._data.rates import at_limits, rates_of
from pytest_memprofile._data.sections import Sections, added, places_in, sections_of
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._data.steps import sections_of_workload

# Keys of `context` that the gate itself reads.
SHARED = "shared"  # the fixture that started a shared instance, and which of its instances this is
THREADS = "threads"  # torch's, where CPU kernels stand in for the device's
COMPILE_CACHE = "compile cache"  # "cold" or "warm"

# The phases of start-up that no other figure holds while the profile run is higher.
_PHASES_AS_CALLS = {
    "init": "setting the device up",
    "kv_cache": "making the KV cache",
    "graph_capture": "capturing graphs",
    "warm_up": "warming up",
}
_CALLS_OF_START_UP = (REST_OF_START_UP, *_PHASES_AS_CALLS.values())

ANY_PEAK = "any peak"  # in `explained`

# Follows a stack's path to name its mean growth, which is stored where it is not the typical one.
MEAN = " (mean)"


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Start-up and requests are apart, since a shared engine's first test is not always one test.

    Peaks leave out the KV cache: with it, an engine's total is constant by design.
    """

    weights_bytes: int = 0
    buffers_bytes: int | None = None
    load_overshoot_bytes: int | None = None
    startup_activation_bytes: int | None = None
    startup_peak_bytes: int | None = None
    sampler_warm_up_bytes: int | None = None
    requests_activation_bytes: int | None = None
    requests_kept_bytes: int | None = None
    requests_peak_bytes: int | None = None
    budget_bytes: int | None = None
    kv_cache_bytes: int | None = None
    kv_cache_tokens: int | None = None
    fragmentation_bytes: int | None = None
    sleep_left_bytes: int | None = None
    refused_bytes: int | None = None  # the largest allocation that the device refused
    request_count: int | None = None
    growth_bytes_per_layer: dict[str, dict[str, int]] = field(default_factory=dict)  # phase, path
    # None in an entry of format 1. They explain the figures, and alone make no difference.
    places: Sections | None = field(default=None, compare=False)
    undercharged: Sizes | None = None  # by how much each of the engine's own figures is too low
    limits: Sections | None = None  # the workload's steps, each by place
    calls: Sections = field(default_factory=dict)  # each method's highest call, by place
    left: Sizes | None = None  # what outlives it, by place
    headroom: Sizes | None = None  # the device's least free memory, by phase
    rates: Sizes | None = None  # growth for each request
    host: Sizes | None = None  # by moment and holder
    known_faults: tuple[Fault, ...] = ()
    context: dict[str, str] = field(default_factory=dict)
    # What the run measured and the entry is too old to have. The upgrade sets it; no file has it.
    not_yet_recorded: tuple[str, ...] = field(default=(), compare=False)
    # By figure: how much of a rise is work that the entry's own run did not do, or did not count.
    explained: Sizes = field(default_factory=dict, compare=False)

    def growth(self, phase: str, path: str) -> int | None:
        return self.growth_bytes_per_layer.get(phase, {}).get(path)

    def mean_growth(self, phase: str, path: str) -> int | None:
        mean = self.growth(phase, path + MEAN)
        return self.growth(phase, path) if mean is None else mean

    def start_up(self) -> "Figures":
        """The figures that all tests of a shared instance have in common."""
        growth = {p: stacks for p, stacks in self.growth_bytes_per_layer.items() if p != "requests"}
        return replace(
            self,
            requests_activation_bytes=None,
            requests_kept_bytes=None,
            requests_peak_bytes=None,
            sleep_left_bytes=None,
            request_count=None,
            calls={name: n for name, n in self.calls.items() if name in _CALLS_OF_START_UP},
            rates=at_limits(self.rates or {}) or None,
            host=self.host and of_instance(self.host),
            headroom=None,
            growth_bytes_per_layer=growth,
            context={},
        )


SIZES = tuple(each.name for each in fields(Figures) if each.name.endswith("_bytes"))
COUNTS = ("kv_cache_tokens", "request_count")
# The fields that are sizes by name, each with the check that holds it.
TABLES = {"undercharged": "undercharge", "left": "teardown", "headroom": "headroom"}
TABLES |= {"rates": "request_leak", "host": "host"}
HELD_AS_SUMS = ("undercharged", "left")  # in the others, each size is a figure of its own


def peak_less_kv_cache(profile: Profile, phase: Phase) -> int:
    is_early = phase.name in ("init", "load", "profile_run", "graph_estimate")
    graphs = 0 if is_early or phase.name == "kv_cache" else profile.graph_bytes
    return phase.peak_bytes - profile.kv_cache_in(phase) + graphs + profile.outside_torch_bytes


def startup_peak_phase(profile: Profile) -> Phase | None:
    phases = [phase for phase in profile.phases if phase.name in START_UP_PEAKS]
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
    figures = Figures(
        weights_bytes=profile.weights_bytes,
        load_overshoot_bytes=load.peak_bytes - load.end_bytes if load else None,
        startup_peak_bytes=startup_peak,
        requests_peak_bytes=peak_less_kv_cache(profile, requests) if requests else None,
        budget_bytes=profile.budget_bytes,
        kv_cache_bytes=profile.kv_cache_bytes,
        kv_cache_tokens=profile.kv_cache_tokens,
        fragmentation_bytes=profile.fragmentation_bytes,
        sleep_left_bytes=profile.sleep.left_bytes if profile.sleep else None,
        refused_bytes=_largest_refused(profile),
        request_count=profile.requests.count if profile.requests else None,
        calls={
            call.name: added(call.places, {OTHER: call.peak_bytes - sum(call.places.values())})
            for call in (*profile.calls, *phases_as_calls(profile))
            if call.peak_bytes
        },
        left=profile.teardown.places if profile.teardown else None,
        headroom=profile.headroom or None,
        rates=rates_of(profile),
        host=host_of(profile),
        growth_bytes_per_layer=growth,
        undercharged=_undercharged(profile),
        limits=sections_of_workload(profile),
        context=profile.context,
    )
    return figures if profile.places is None else _with_parts(figures, profile)


def phases_as_calls(profile: Profile) -> list[Call]:
    """What each took and gave back. In pytest's process, an earlier engine may have spared it."""
    calls: dict[str, Call] = {}
    is_held = profile.is_engine and not profile.shares_process and profile.refusals is not None
    for phase in sorted(profile.phases, key=_given_back) if is_held else ():
        if (name := _PHASES_AS_CALLS.get(phase.name)) and (size := _given_back(phase)) >= MiB // 4:
            freed = added(phase.at_peak or {}, less=[phase.at_end or phase.at_peak or {}])
            places = {place: min(n, size) for place, n in freed.items() if n > 0 and place != OTHER}
            calls[name] = Call(name, size, size, places)
    return list(calls.values())


def _given_back(phase: Phase) -> int:
    return phase.peak_bytes - max(phase.start_bytes, phase.end_bytes)


def _largest_refused(profile: Profile) -> int | None:
    if profile.refusals is None:
        return None
    return max((refusal.size_bytes for refusal in profile.refusals), default=0)


def _undercharged(profile: Profile) -> Sizes | None:
    if (sizing := profile.sizing) is None or profile.places is None:
        return None
    measured = {"weights": profile.weights_bytes, "activation": profile.activation_bytes}
    stated = sizing.engine_figures
    gaps = {name: size - stated[name] for name, size in measured.items() if name in stated}
    return {**gaps, "the rest": sizing.own_bytes - sizing.charged_bytes - sum(gaps.values())}


def _with_parts(figures: Figures, profile: Profile) -> Figures:
    """The parts of the peaks, so that a fall in one cannot hide a rise in another."""
    start_up = [phase for phase in profile.phases if phase.name not in SERVING]
    idle = profile.weights_bytes
    if start_up:
        idle = start_up[-1].held_bytes - profile.kv_cache_in(start_up[-1])
    run, requests = profile.phase("profile_run"), profile.phase("requests")
    # From the end of start-up, since what is there when a test begins depends on earlier tests.
    activation = kept = None
    if serving := serving_peak_phase(profile):
        activation = serving.peak_bytes - profile.kv_cache_in(serving) - idle
    if requests and requests.at_end is not None:
        kept = requests.held_bytes - profile.kv_cache_in(requests) - idle
    sections = sections_of(profile)
    sampler = sum(places_in(sections, "sampler_warm_up_bytes").values())
    return replace(
        figures,
        sampler_warm_up_bytes=sampler if profile.phase("sampler_warm_up") else None,
        buffers_bytes=idle - profile.weights_bytes if len(start_up) > 1 else None,
        startup_activation_bytes=run.peak_bytes - run.start_bytes if run else None,
        requests_activation_bytes=activation,
        requests_kept_bytes=kept,
        places=sections,
    )
