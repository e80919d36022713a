from dataclasses import replace

import pytest

from pytest_memprofile._checks import CHECKS
from pytest_memprofile._checks.limits import DEFAULTS, figures_to_store
from pytest_memprofile._data.figures import figures_of
from pytest_memprofile._data.policy import Policy, Tolerance
from pytest_memprofile._data.profile import (
    HostMemory,
    Occupancy,
    Refusal,
    Requests,
    Sizing,
    Sleep,
    Stack,
    Stray,
    Teardown,
)
from pytest_memprofile._data.sizes import GiB, KiB, MiB
from pytest_memprofile._verdicts import judge
from tests.checks.profiles import ACTIVATION, BUDGET, CACHE, WEIGHTS, engine, phases, workload

OWN = WEIGHTS + ACTIVATION
BASELINE = replace(
    figures_of(engine(fragmentation_bytes=GiB, workload=workload(), host={})),
    undercharged={"the rest": 0},
    headroom={"sleep": 8 * GiB},
    refused_bytes=GiB,
)


def verdicts(profile, baseline=BASELINE, recording=False, **policy):
    baselines = {profile.key: baseline} if baseline else {}
    return {v.check: v for v in judge([profile], baselines, Policy(**policy), recording=recording)}


def statuses(*args, **kwargs):
    return {check: verdict.status for check, verdict in verdicts(*args, **kwargs).items()}


@pytest.mark.parametrize(
    ("excess", "cache", "status"), [(0, 0, "pass"), (GiB, 0, "warn"), (GiB, CACHE, "fail")]
)
def test_an_engine_with_no_kv_cache_only_warns_of_its_fraction(excess, cache, status):
    encoder = engine(peak_bytes=BUDGET + excess, kv_cache_bytes=cache, sizing=None)
    assert statuses(encoder, None)["fraction"] == status


def growing(size, phase="profile_run", **more):
    return {"stacks": (Stack("layers", phase, 32, size, **more),)}


def leaking(size, **more):
    served = tuple(range(50))
    return {"requests": Requests(50, served, tuple(n * size for n in served), (0,) * 50, **more)}


# For each check: a change just inside its default tolerance, and one just outside.
EDGES = {
    "layer_growth": (growing(16 * KiB), growing(17 * KiB)),
    "neighbour": tuple({"sizing": Sizing(OWN + n * MiB, OWN, GiB, GiB)} for n in (160, 170)),
    "profile_covers_run": tuple({"phases": phases(requests=n * MiB)} for n in (320, 330)),
    "request_leak": (leaking(0), leaking(1)),
    "fraction": tuple({"peak_bytes": BUDGET + n * MiB} for n in (320, 330)),
    "peak": tuple({"phases": phases(profile_run=n)} for n in (MiB, MiB + 1)),
    "kv_floor": tuple({"kv_cache_bytes": CACHE - n} for n in (MiB, MiB + 1)),
    "load_peak": tuple({"phases": phases(load=n)} for n in (MiB, MiB + 1)),
    "fragmentation": tuple({"fragmentation_bytes": GiB + n * MiB} for n in (150, 151)),
    "teardown": tuple({"teardown": Teardown(n * MiB)} for n in (710, 720)),
    "sleep": tuple({"sleep": Sleep(1, WEIGHTS + CACHE - n * MiB)} for n in (710, 720)),
    "undercharge": tuple(
        {"sizing": Sizing(OWN - n * MiB, OWN, 0, 0), "places": {}} for n in (40, 41)
    ),
    "kv_leak": tuple(
        {"workload": workload(idle_kv_blocks=n), "kv_cache_blocks": 1024} for n in (0, 1)
    ),
    "step_peak": tuple({"workload": workload(decode=n)} for n in (MiB, MiB + 1)),
    "worst_request": tuple({"workload": workload(prefill=n * MiB)} for n in (320, 330)),
    "out_of_memory": tuple({"refusals": (Refusal(GiB + n, 0, "load"),)} for n in (MiB, MiB + 1)),
    "headroom": tuple(
        {"headroom": {"sleep": 8 * GiB - n * MiB}, "occupancy": (Occupancy("sleep", BUDGET, 0),)}
        for n in (150, 151)
    ),
    "host": tuple(
        {"host": {"after start-up": HostMemory({"table": n}, {"table": n})}}
        for n in (512 * KiB, 512 * KiB + 1)
    ),
    "stray_device": ({"strays": ()}, {"strays": (Stray(1, 512, "load"),)}),
}


def test_every_check_has_a_tolerance_and_an_edge():
    assert set(CHECKS) == set(DEFAULTS) == set(EDGES)


@pytest.mark.parametrize("check", CHECKS)
def test_quiet_inside_the_tolerance_and_fires_outside(check):
    inside, outside = (statuses(engine(**change))[check] for change in EDGES[check])
    assert (inside, outside) == ("pass", "fail")


@pytest.mark.parametrize("check", CHECKS)
def test_can_be_tuned_and_turned_off_by_name(check):
    profile = engine(**EDGES[check][1])
    assert statuses(profile, tolerances={check: Tolerance(4 * GiB)})[check] == "pass"
    assert statuses(profile, disabled=(check,))[check] == "not_measured"


def test_with_nothing_to_judge_every_check_says_why():
    empty = dict.fromkeys(("budget_bytes", "kv_cache_bytes", "sizing", "refusals"))
    judged = verdicts(engine(phases=(), stacks=(), **empty), None).values()
    assert {(verdict.status, bool(verdict.message)) for verdict in judged} == {
        ("not_measured", True)
    }


def test_a_failed_measurement_is_an_error_and_passes_nothing():
    assert statuses(engine(phases=(), errors=("the driver hung",))) == {"measurement": "error"}


def test_hardware_gets_more_slack_than_the_virtual_device():
    over = {"peak_bytes": BUDGET + 600 * MiB}
    assert statuses(engine("hardware", **over))["fraction"] == "pass"
    assert statuses(engine("virtual", **over))["fraction"] == "fail"


def test_graph_memory_is_outside_the_fraction_and_held_by_peak():
    found = statuses(engine(graph_bytes=2 * GiB, peak_bytes=BUDGET + 2 * GiB))
    assert (found["fraction"], found["profile_covers_run"], found["peak"]) == (
        "pass",
        "pass",
        "fail",
    )


def test_memory_outside_torch_counts_unless_it_came_before_the_budget():
    outside = {"outside_torch_bytes": GiB, "peak_bytes": BUDGET + GiB}
    assert "outside torch 1 GiB" in verdicts(engine(**outside))["fraction"].message
    assert statuses(engine(**outside, driver_bytes=GiB))["fraction"] == "pass"


@pytest.mark.parametrize(("stated", "status"), [(CACHE, "pass"), (CACHE // 2, "fail")])
def test_a_stated_kv_size_replaces_the_fraction(stated, status):
    assert (
        statuses(engine(stated_kv_cache_bytes=stated, peak_bytes=2 * BUDGET))["fraction"] == status
    )


def test_neighbour_only_warns_if_a_stranger_moved_during_start_up():
    assert statuses(engine(sizing=Sizing(OWN + GiB, OWN, 0, GiB)))["neighbour"] == "warn"


@pytest.mark.parametrize(("context", "status"), [(GiB, "fail"), (0, "pass")])
def test_a_reading_of_the_whole_device_has_the_engines_own_context_in_it(context, status):
    sizing = Sizing(OWN + 3 * GiB, OWN, 2 * GiB, 2 * GiB)
    assert statuses(engine(sizing=sizing, driver_bytes=context))["neighbour"] == status


def test_an_excess_that_nobody_else_holds_is_not_a_neighbours():
    assert statuses(engine(sizing=Sizing(OWN + GiB, OWN, 0, 0)))["neighbour"] == "pass"


@pytest.mark.parametrize("recording", [False, True])
def test_no_baseline_blesses_autograd_in_a_profile_run(recording):
    profile = engine(**growing(MiB, autograd=True))
    verdict = verdicts(profile, figures_of(profile), recording)["layer_growth"]
    assert (verdict.status, verdict.needs_baseline) == ("fail", False)


def test_a_baseline_holds_legitimate_growth_and_the_marker_still_limits_it():
    profile = engine(**growing(2 * MiB, "requests", autograd=True))
    assert statuses(profile, figures_of(profile))["layer_growth"] == "pass"
    assert statuses(profile, figures_of(profile), max_layer_growth=MiB)["layer_growth"] == "fail"


def test_what_a_sleeping_engine_keeps_is_held_to_its_baseline():
    def asleep(left):
        return engine("virtual", sleep=Sleep(1, WEIGHTS + CACHE, left_bytes=left * MiB))

    baseline = figures_of(asleep(400))
    assert statuses(asleep(419), baseline)["sleep"] == "pass"
    more = verdicts(asleep(421), baseline)["sleep"]
    assert (more.status, more.needs_baseline) == ("fail", True)
    assert "still holds 421 MiB, up by 21 MiB" in more.message
    assert statuses(asleep(900), replace(baseline, sleep_left_bytes=None))["sleep"] == "pass"


def test_compiled_layers_are_not_measured():
    verdict = verdicts(engine(stacks=(), compiled_stacks=("model.layers",)))["layer_growth"]
    assert verdict.status == "not_measured"
    assert "model.layers" in verdict.message


@pytest.mark.parametrize(
    ("observed", "policy", "status"),
    [
        (False, {}, "fail"),
        (True, {}, "warn"),
        (True, {"marked": True}, "fail"),
        (True, {"missing_baseline": "fail"}, "fail"),
        (False, {"missing_baseline": "warn"}, "warn"),
    ],
)
def test_a_missing_baseline_is_said_once(observed, policy, status):
    found = statuses(engine(observed=observed), None, **policy)
    assert [s for s in found.values() if s in ("fail", "warn")] == [status]
    assert found["fraction"] == "pass"


def test_start_up_is_judged_with_the_first_test_only():
    broken = {**growing(MiB, autograd=True), "kv_cache_bytes": CACHE, "phases": phases(load=GiB)}
    assert "fail" in statuses(engine(**broken)).values()
    assert "fail" not in statuses(engine(**broken, first_test=False)).values()


def test_what_the_test_itself_kept_is_no_leak():
    assert statuses(engine(**leaking(MiB, outlived_on_device=0)))["request_leak"] == "pass"


def test_versions_that_differ_are_shown_and_excuse_nothing():
    baseline = replace(BASELINE, context={"torch": "2.10.0"})
    verdict = verdicts(engine(**growing(MiB), context={"torch": "2.13.0"}), baseline)[
        "layer_growth"
    ]
    assert verdict.status == "fail"
    assert "torch 2.10.0 → 2.13.0" in verdict.message


def test_an_update_moves_only_the_figures_that_left_their_tolerance():
    stored = figures_of(engine())
    noisy = engine(phases=phases(profile_run=MiB), context={"torch": "3"}, **growing(KiB))
    assert figures_to_store(stored, figures_of(noisy), noisy, Policy()) == stored
    grown = replace(noisy, phases=phases(profile_run=MiB, requests=GiB))
    expected = replace(stored, requests_peak_bytes=OWN + GiB, context={"torch": "3"})
    assert figures_to_store(stored, figures_of(grown), grown, Policy()) == expected
