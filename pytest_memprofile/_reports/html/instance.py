"""All that was measured of one instance: its figures, its charts and the tensors that it kept."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pytest_memprofile._data.figures import Figures, figures_of
from pytest_memprofile._data.places import Place
from pytest_memprofile._data.profile import Profile, Retained, Stack
from pytest_memprofile._data.sections import (
    IN_ORDER,
    Sections,
    highest_in_start_up,
    sections_of,
    whole_peak,
)
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._reports.digest import Finding, engine_figures
from pytest_memprofile._reports.html.charts import GrowthChart, PhasesChart, RunChart
from pytest_memprofile._reports.html.devices import Bar
from pytest_memprofile._reports.html.places import PlaceBars, place_bars

_STACK_CHARTS = 3


class _Figure(NamedTuple):
    title: str
    legend: dict[str, str]
    chart: GrowthChart | PhasesChart | RunChart | PlaceBars


class _PeakRow(NamedTuple):
    name: str
    size: int
    stored: int | None
    line: str | None


class InstanceSection:
    def __init__(self, profile: Profile, baseline: Figures | None, of_test: list[Finding]) -> None:
        self.profile, self.baseline, self.bar = profile, baseline or Figures(), Bar(profile)
        self.findings = [each for each in of_test if each.verdict.instance_key == profile.key]
        self.failing = {each.verdict.check for each in self.findings if each.verdict.fails}
        self.figures = list(_charts(profile, baseline, self.failing))
        self.remarks = list(_remarks(profile))
        self.kept = [(when, group) for when, groups in _kept(profile) for group in groups]
        now, in_steps = figures_of(profile), profile.workload.places if profile.workload else {}
        self.steps = list(_peak_rows(now.limits or {}, self.baseline.limits or {}, in_steps))
        self.calls = list(_peak_rows(now.calls, self.baseline.calls, profile.places or {}))


def _remarks(profile: Profile) -> Iterator[str]:
    if profile.raised:
        yield f"Start-up ended with {profile.raised}"
    yield from (f"Note: {note}" for note in profile.notes)
    if figures := engine_figures(profile):
        yield f"The engine's own figures: {figures}"
    if profile.context:
        yield "Run with " + ", ".join(f"{key} {value}" for key, value in profile.context.items())


def _charts(profile: Profile, baseline: Figures | None, failing: set[str]) -> Iterator[_Figure]:
    if profile.phases and profile.places is not None:
        yield from _by_place(profile, baseline)
    elif profile.phases:
        keys = {"peak": "peak", "stays": "held at the end"}
        if profile.budget_bytes:
            keys["limit"] = "budget"
        yield _Figure("Over the phases", keys, PhasesChart(profile.phases, profile.budget_bytes))
    stacks = sorted(profile.stacks, key=lambda stack: -stack.growth_bytes_per_layer)
    for position, stack in enumerate(stacks[:_STACK_CHARTS]):
        # One flat chart shows that layers were seen. The table has the rest.
        if stack.after_layer_bytes and (position == 0 or stack.growth_bytes_per_layer):
            yield _stack_chart(stack, baseline, "layer_growth" in failing)
    if (requests := profile.requests) and len(requests.served) > 2:
        for side, held in (("Device", requests.device_bytes), ("Host", requests.host_bytes)):
            if held and held[-1] > held[0]:
                chart = GrowthChart(
                    held,
                    first=f"request {requests.served[0]:,}",
                    last=f"request {requests.served[-1]:,}",
                    baseline_step=None,
                    alarming="request_leak" in failing,
                )
                yield _Figure(f"{side} memory between requests", {}, chart)


def _by_place(profile: Profile, baseline: Figures | None) -> Iterator[_Figure]:
    head, base = sections_of(profile), baseline.places if baseline else None
    phases = [name for name in IN_ORDER if profile.phase(name)]
    if not phases:
        return
    keys = {"stays": "this run", **({} if base is None else {"limit": "baseline"})}
    aside = ", KV cache aside" if profile.kv_cache_bytes else ""
    yield _Figure(f"Over the run{aside}", keys, RunChart(phases, head, base))
    # A baseline names the places of these peaks only.
    judged = [name for name in phases if name in (highest_in_start_up(head), "requests")]
    if not judged:
        return
    highest = max(judged, key=lambda name: sum(whole_peak(head, name).values()))
    keys = {"stays": "this run", **({} if base is None else {"grown": "above the baseline"})}
    bars = place_bars(profile, highest, head, base)
    yield _Figure(f"The peak of {highest.replace('_', ' ')}, by place", keys, bars)


def _stack_chart(stack: Stack, baseline: Figures | None, failed: bool) -> _Figure:
    stored = baseline.growth(stack.phase, stack.path) if baseline else None
    alarming = failed and stack.growth_bytes_per_layer > (stored or 0)
    keys = {
        "grown" if alarming else "stays": f"{format_size(stack.growth_bytes_per_layer)} per layer"
    }
    if stored is not None:
        keys["limit"] = f"baseline {format_size(stored)}"
    # The first step is no growth: from the second layer on, the stack's input is held besides.
    skipped = int(len(stack.after_layer_bytes) > 3 and not stack.growth_bytes_per_layer)
    chart = GrowthChart(
        stack.after_layer_bytes[skipped:],
        first=f"layer {1 + skipped}",
        last=f"layer {len(stack.after_layer_bytes)} of {stack.layers}",
        baseline_step=stored,
        alarming=alarming,
    )
    return _Figure(f"{stack.path}, {stack.phase.replace('_', ' ')}", keys, chart)


def _kept(profile: Profile) -> Iterator[tuple[str, tuple[Retained, ...]]]:
    for stack in profile.stacks:
        yield f"after each layer of {stack.path}", stack.kept
    if profile.requests:
        yield "after each request", profile.requests.kept_on_device
        yield "after each request, on the host", profile.requests.kept_on_host
    if profile.sleep:
        yield "while asleep", profile.sleep.kept
    if profile.teardown:
        yield "after closing", profile.teardown.kept
    for stray in profile.strays or ():
        yield f"on device {stray.index}", stray.kept
    for phase in profile.phases:
        yield f"at the peak of {phase.name.replace('_', ' ')}", phase.largest


def _peak_rows(now: Sections, stored: Sections, known: Mapping[str, Place]) -> Iterator[_PeakRow]:
    for name, places in now.items():
        largest = max(places.keys() & known.keys(), key=lambda n: (places[n], n), default=None)
        before = sum(stored[name].values()) if name in stored else None
        yield _PeakRow(name, sum(places.values()), before, largest and str(known[largest].line))
