"""The checks of an engine at its limits, and of its own arithmetic."""

from dataclasses import replace

import pytest

from pytest_memprofile._baselines.file_format import Key, read_entries, render_entries
from pytest_memprofile._baselines.merging_figures import merge_figures
from pytest_memprofile._baselines.three_way import Unknowable
from pytest_memprofile._checks.limits import figures_to_store
from pytest_memprofile._data.figures import figures_of
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Phase, Requests, Sizing, Workload
from pytest_memprofile._data.report import TestRecord
from pytest_memprofile._data.sizes import GiB, KiB, MiB
from pytest_memprofile._reports.protected import protected
from pytest_memprofile._verdicts import judge
from tests.checks.profiles import ACTIVATION, CACHE, WEIGHTS, engine, phases, workload

OWN = WEIGHTS + ACTIVATION


def at_limits(**changes):
    return engine(**{"workload": workload(), "places": {}, "kv_cache_blocks": 8192, **changes})


def stored(profile, before=None):
    return figures_to_store(before, figures_of(profile), profile, Policy())


def verdicts(check, profile, baseline=None):
    found = judge([profile], {profile.key: baseline or stored(at_limits())}, Policy())
    return [verdict for verdict in found if verdict.check == check]


def verdict(*args):
    return verdicts(*args)[0]


def said_of(*profiles):
    return protected([TestRecord(id="t", outcome="passed", instances=profiles)])


def accepting(profile):
    faults = tuple(f for v in judge([profile], {}, Policy(), recording=True) for f in v.faults)
    return replace(stored(profile), known_faults=faults)


def test_a_healthy_engine_passes_every_check_of_its_limits():
    checks = ("step_peak", "worst_request", "kv_leak", "undercharge")
    assert [verdict(check, at_limits()).status for check in checks] == ["pass"] * 4


def test_a_rise_in_decode_fails_under_a_higher_prefill_with_its_line_and_request():
    failure = verdict("step_peak", at_limits(workload=workload(decode=96 * MiB)))
    assert failure.headline.startswith("decode in the most sequences takes 160 MiB, up by 96 MiB")
    assert "new  attention.py:7 in forward" in failure.message
    assert "request   llm.generate(many)" in failure.message


def test_a_fall_in_one_step_is_a_gain_and_does_not_pay_for_a_rise_in_another():
    before = stored(at_limits(workload=workload(sampler=GiB)))
    assert verdict("step_peak", at_limits(), before).gained_bytes == GiB
    assert verdict("step_peak", at_limits(workload=workload(decode=2 * MiB)), before).fails


@pytest.mark.parametrize("changes", [{"kept": {"other": 8 * MiB}}, {"outside_torch_bytes": GiB}])
def test_what_the_limits_leave_behind_is_held_too(changes):
    failure = verdict("step_peak", at_limits(workload=workload(**changes)))
    assert failure.fails
    assert "keeps after its limits" in failure.headline


def test_a_sleep_after_use_is_held_to_its_remainder():
    before = stored(at_limits(workload=workload(asleep={"other": GiB})))
    same, more = (at_limits(workload=workload(asleep={"other": n * GiB})) for n in (1, 2))
    assert [verdict("step_peak", p, before).status for p in (same, more)] == ["pass", "fail"]


def test_a_scenario_that_now_raises_fails_and_one_that_always_did_is_only_listed():
    first, second = workload().scenarios
    broken = at_limits(workload=workload(scenarios=(first, replace(second, raised="KeyError: 3"))))
    assert (
        "the most sequences, which were not measured: KeyError"
        in verdict("step_peak", broken).message
    )
    assert verdict("step_peak", broken, stored(broken)).status == "pass"
    assert ("t, engine: not exercised, the most sequences: KeyError: 3", 1) in said_of(broken)


def test_an_engine_that_could_not_be_exercised_is_never_a_pass():
    nothing = Workload(engine_id="one", state="run", left_out={"every limit": "it had requests"})
    profile = at_limits(workload=nothing)
    assert verdict("step_peak", profile).fails
    for check in ("step_peak", "worst_request", "kv_leak"):
        unrecorded = verdict(check, profile, stored(profile))
        assert (unrecorded.status, "it had requests" in unrecorded.message) == (
            "not_measured",
            True,
        )


def test_an_older_baseline_is_listed_as_not_yet_recorded():
    older = replace(stored(at_limits()), limits=None, undercharged=None)
    for check in ("step_peak", "undercharge"):
        assert "an update records it" in verdict(check, at_limits(), older).message


def test_a_known_fault_of_the_sampler_excuses_neither_its_growth_nor_the_forward_pass():
    def statuses(**rises):
        profile = at_limits(workload=workload(**rises))
        return [v.status for v in verdicts("worst_request", profile, known)]

    known = accepting(at_limits(workload=workload(sampler=3 * GiB)))
    assert statuses(sampler=3 * GiB) == ["known"]
    assert statuses(sampler=4 * GiB) == ["fail"]
    assert statuses(sampler=3 * GiB, prefill=GiB) == ["fail", "known"]


def test_running_out_of_memory_fails_even_within_the_budget():
    first, second = workload().scenarios
    ran_out = replace(first, raised="OutOfMemoryError: NPU out of memory", out_of_memory=True)
    failure = verdict("worst_request", at_limits(workload=workload(scenarios=(ran_out, second))))
    assert failure.headline == "prefill in a full step runs engine out of memory"


def smaller_profile_run(**changes):
    less = 256 * MiB
    return at_limits(
        phases=phases(profile_run=-less), activation_bytes=ACTIVATION - less, **changes
    )


def test_a_smaller_profile_run_fails_if_requests_need_what_they_did():
    failure = verdict("worst_request", smaller_profile_run())
    assert failure.headline.startswith("the profile run takes 256 MiB less, but requests do not")


def test_a_smaller_profile_run_is_a_gain_only_if_the_limits_fell_with_it():
    assert verdict("peak", smaller_profile_run(workload=None)).gained_bytes == 0
    leaner = smaller_profile_run(workload=workload(prefill=-256 * MiB))
    assert verdict("worst_request", leaner).status == "pass"
    assert verdict("peak", leaner).gained_bytes == 256 * MiB


@pytest.mark.parametrize("figure", ["weights", "activation"])
def test_undercharging_names_the_figure_that_is_too_low(figure):
    def charging(less):
        figures = {"weights": WEIGHTS, "activation": ACTIVATION}
        figures[figure] -= less
        return at_limits(sizing=Sizing(OWN - less, OWN, 0, 0, figures))

    before = stored(charging(100 * MiB))
    assert verdict("undercharge", charging(100 * MiB), before).status == "pass"
    failure = verdict("undercharge", charging(1124 * MiB), before)
    assert "1 GiB more than in its baseline" in failure.headline
    assert f"figure for {figure} is 1.1 GiB too low" in failure.message


def test_the_samplers_warm_up_has_a_peak_of_its_own():
    def warming(size):
        serving = WEIGHTS + CACHE
        warm_up = Phase("sampler_warm_up", serving, serving + size, serving)
        return at_limits(phases=(*phases()[:3], warm_up, phases()[3]))

    before = stored(warming(100 * MiB))
    assert verdict("peak", warming(100 * MiB), before).status == "pass"
    assert (
        "the sampler's warm-up takes 200 MiB" in verdict("peak", warming(200 * MiB), before).message
    )


def leaking(size):
    served = tuple(range(0, 24, 3))
    held = tuple(n * size for n in served)
    return at_limits(workload=workload(requests=Requests(24, served, held, (0,) * 8)))


def test_the_gates_own_requests_show_a_leak_in_a_test_that_made_too_few():
    assert [verdict("request_leak", leaking(n * KiB)).status for n in (0, 64)] == ["pass", "fail"]


def test_a_known_leak_at_the_limits_is_not_gone_in_a_run_without_them():
    known, served = accepting(leaking(64 * KiB)), tuple(range(50))
    without = at_limits(workload=None, requests=Requests(50, served, (0,) * 50, (0,) * 50))
    assert [v.faults for v in verdicts("request_leak", without, known)] == [()]
    assert "is gone" in verdicts("request_leak", leaking(0), known)[-1].message


def test_an_update_without_the_limits_keeps_them():
    before = stored(at_limits())
    assert stored(at_limits(workload=None), before) == before
    assert stored(at_limits(workload=workload(decode=KiB)), before) == before
    assert stored(at_limits(workload=workload(decode=8 * MiB)), before) != before


def test_the_limits_survive_a_baseline_file(tmp_path):
    entries, file = {Key("t", "d", "i"): stored(at_limits())}, tmp_path / "b.json"
    file.write_bytes(render_entries(entries, file))
    assert read_entries(file) == entries
    assert entries[Key("t", "d", "i")].limits


def test_changes_to_different_steps_merge_and_changes_to_one_do_not():
    def side(**rises):
        return stored(at_limits(workload=workload(**rises)))

    merged = merge_figures(side(), side(decode=8 * MiB), side(sampler=4 * MiB))
    assert merged.limits == side(decode=8 * MiB, sampler=4 * MiB).limits
    with pytest.raises(Unknowable, match="decode in the most sequences"):
        merge_figures(side(), side(decode=8 * MiB), side(decode=4 * MiB))


def test_a_report_says_how_far_engines_were_taken_and_which_were_not():
    assert said_of(at_limits(), engine()) == [
        ("t, engine: not taken to its limits, so only the test's own requests are covered", 1),
        ("taken to 8,192 of 8,192 tokens in a step", 1),
    ]


def test_a_budget_that_is_passed_because_of_a_smaller_profile_run_says_so():
    before = stored(at_limits(workload=workload(prefill=GiB)))
    failure = verdict("worst_request", smaller_profile_run(workload=workload(prefill=GiB)), before)
    assert "1 GiB past its budget" in failure.headline
    assert "cause     the profile run takes 256 MiB less" in failure.message


@pytest.mark.parametrize(("outside", "is_named"), [(-GiB, True), (GiB, False)])
def test_a_negative_figure_of_the_engines_is_named_as_the_cause(outside, is_named):
    sizing = Sizing(OWN, OWN, 0, 0, {"outside torch": outside})
    failure = verdict("fraction", at_limits(sizing=sizing, peak_bytes=OWN + CACHE + GiB))
    assert ("figure for outside torch is -1 GiB" in failure.message) == is_named
