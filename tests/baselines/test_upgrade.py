"""Entries of earlier formats against today's runs, on made-up profiles."""

import json
from dataclasses import replace

import pytest

from pytest_memprofile._baselines.file_format import read_entries
from pytest_memprofile._checks.case import Why
from pytest_memprofile._data.figures import TABLES, Figures, figures_of
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Phase, Stack, Workspaces
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._data.upgrade import upgraded
from pytest_memprofile._reports.wording.not_measured import REASONS
from pytest_memprofile._verdicts import judge
from pytest_memprofile._verdicts.unmeasured import with_unmeasured
from tests.checks.profiles import engine
from tests.project import ROOT


def run(*, weights=500, warm_up=None, requests=None, **changes):
    """Sizes are in MiB, and those of the phases are above the weights."""
    held = weights * MiB
    work = {n: s for n, s in (("warm_up", warm_up), ("requests", requests)) if s is not None}
    phases = [Phase(name, held, held + size * MiB, held) for name, size in work.items()]
    if changes.setdefault("engine", "factory") == "factory":
        phases.insert(0, Phase("load", 0, held, held))
    facts = dict.fromkeys(("fraction", "budget_bytes", "kv_cache_bytes", "sizing"))
    facts |= {"stacks": tuple(Stack("layers", name, 8, MiB) for name in work), "places": {}}
    return replace(engine(), weights_bytes=held, phases=tuple(phases), **facts | changes)


def entry(requests, *, watched=False, layers=True):
    """As format 1 stored it."""
    return Figures(
        weights_bytes=500 * MiB,
        load_overshoot_bytes=None if watched else 0,
        startup_peak_bytes=None if watched else 500 * MiB,
        requests_peak_bytes=(500 + requests) * MiB,
        growth_bytes_per_layer={"requests": {"layers": MiB}} if layers else {},
    )


def as_format_2(figures):
    later = ("sampler_warm_up_bytes", "refused_bytes", "request_count", *TABLES)
    return replace(figures, calls={}, **dict.fromkeys(later))


def gate(profile, stored):
    """The checks that object, and the list of what is not yet recorded."""
    held = upgraded({profile.key: stored}, [profile])
    found = with_unmeasured(judge([profile], held, Policy()), [profile], held, Policy())
    listed = "".join(v.message for v in found if v.check == "baseline")
    return {(v.check, v.status) for v in found if v.fails or v.status == "warn"}, listed


WATCHED = {"engine": "watch", "requests": 10, "unregistered_bytes": 32 * MiB}
# An entry, its unchanged test, that test with real growth, and a figure that the entry lacks.
CASES = {
    "plain": (entry(10), run(requests=10), run(requests=12), "requests_activation_bytes"),
    "a sub-object beside a call": (
        entry(10),
        run(requests=10, indirect_work=True),
        run(requests=12, indirect_work=True),
        "requests_activation_bytes",
    ),
    "a call that took nothing": (entry(0), run(requests=0), run(requests=2), "requests_activation"),
    "a generator": (
        entry(0, layers=False),
        run(requests=10, indirect_work=True),
        run(requests=10, indirect_work=True, weights=502),
        "requests_peak_bytes, growth of layers in requests",
    ),
    "an unregistered tensor": (
        entry(10, watched=True),
        run(weights=532, **WATCHED),
        run(weights=534, **WATCHED),
        "unregistered_bytes",
    ),
    "a fixture's requests alone": (entry(40), run(warm_up=40), run(warm_up=42), "buffers_bytes"),
    "a fixture's first test": (
        entry(40),
        run(warm_up=40, requests=10),
        run(warm_up=42, requests=10),
        "growth of layers in warm_up",
    ),
    "a fixture's later test": (
        entry(10),
        run(warm_up=40, requests=10),
        run(warm_up=40, requests=12),
        "startup_peak_bytes",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_format_1_passes_an_unchanged_test_and_holds_the_figures_that_it_has(case):
    stored, unchanged, grown, lacking = CASES[case]
    objections, listed = gate(unchanged, stored)
    assert objections == set()
    assert lacking in listed
    assert listed.endswith(REASONS[Why.NOT_YET_RECORDED])
    assert gate(grown, stored)[0] == {("peak", "fail")}


def test_only_an_old_entry_may_lack_a_stack():
    profile = run(requests=10, stacks=(Stack("layers", "requests", 8, MiB, compiled=True),))
    assert gate(profile, entry(10, layers=False))[0] == set()
    assert gate(profile, figures_of(profile)) == (set(), "")
    assert gate(profile, figures_of(replace(profile, stacks=()))) == (
        {("layer_growth", "fail")},
        "",
    )


def test_format_1_holds_a_stack_that_it_has():
    stacks = (Stack("layers", "requests", 8, 2 * MiB),)
    profile = run(requests=10, indirect_work=True, stacks=stacks)
    assert gate(profile, entry(10))[0] == {("layer_growth", "fail")}


def test_format_2_lacks_the_samplers_warm_up():
    profile = run()
    sampler = Phase("sampler_warm_up", 500 * MiB, 600 * MiB, 500 * MiB)
    profile = replace(profile, phases=(*profile.phases, sampler))
    objections, listed = gate(profile, as_format_2(figures_of(profile)))
    assert (objections, listed) == (
        set(),
        f"sampler_warm_up_bytes, refused_bytes: {REASONS[Why.NOT_YET_RECORDED]}",
    )


def test_format_2_loses_only_the_key_that_nothing_reads():
    (stored,) = read_entries(ROOT / "tests/baselines/format_2.json").values()
    assert stored.context == {"threads": "2", "torch": "2.13.0"}


@pytest.mark.parametrize(
    ("device", "figures", "renamed"),
    [
        ("NVIDIA H200 139.81 GiB (dry run)", {}, True),
        ("NVIDIA H200 139.81 GiB (dry run)", {"refused_bytes": 0}, False),
        ("NVIDIA H200 140 GiB", {}, False),
        ("Ascend910B3 60.96 GiB (dry run)", {}, False),
    ],
)
def test_the_generic_devices_figures_are_not_taken_for_an_nvidia_presets(
    tmp_path, device, figures, renamed
):
    tests = {"test_it": {device: {"llm": {"weights_bytes": "1 MiB", **figures}}}}
    (file := tmp_path / "test_it.json").write_text(json.dumps({"format": 2, "tests": tests}))
    [(key, stored)] = read_entries(file).items()
    assert (key.device, stored.weights_bytes) == ("generic " * renamed + device, MiB)


@pytest.mark.parametrize(("requests", "objections"), [(30, set()), (32, {("peak", "fail")})])
def test_an_entry_from_before_workspaces_allows_for_the_largest_and_no_more(requests, objections):
    stored = as_format_2(figures_of(run(requests=10)))
    now = run(requests=requests, workspaces=Workspaces(1, 1, 20 * MiB))
    assert gate(now, stored)[0] == objections
