"""The vLLM probe on torch's CUDA allocator, around a stand-in for vLLM's worker."""

import pytest
import torch

from pytest_memprofile._data.sizes import GiB, MiB
from tests.engines.look_alike import ACTIVATION, GRAPHS
from tests.engines.worker_cases import CASES

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not torch.version.cuda, reason="torch is not a CUDA build"),
]

DEVICE, SEGMENT = "virtual:cuda:3GiB", 4 * MiB
# The check that fails, and what it says.
FAULTS = {
    "BuffersForEachGroup": ("fraction", "more than its budget"),
    "Extensible": ("fraction", "KV cache 1.37 GiB"),
    "SetAside": ("fraction", "120 MiB that the baseline left for them", "0 B set aside"),
    "TransientInEstimate": ("kv_floor", "graph estimate 120 MiB → 184 MiB"),
    "WorkspacePerGraph": ("profile_covers_run", "192 MiB during graph capture", "workspaces"),
    "ColdCompileCache": ("kv_floor", "compile cache warm → cold"),
    "BlocksOverride": ("fraction", "took 128 MiB, for a stated 64 MiB"),
    "KeepsFromItsConstructor": ("peak", "up by 4 MiB"),
    "TemporaryInSetUp": ("peak", "setting the device up takes"),
    "Draft": ("layer_growth", "draft.layers"),
    "LeakOutsideTorch": ("request_leak", "2 MiB more device memory outside torch"),
    "OneBatchOnHost": ("request_leak", "more host memory", "worker.done"),
    "OneBatchOnDevice": ("request_leak", "64 KiB more device memory", "worker.done"),
    "LeakInEachBatch": ("request_leak", "more device memory", "worker.done"),
    "FrontEndApart": ("request_leak", "engine's front end keeps", "output_processor.states"),
    "FrontEndApartInOneBatch": ("request_leak", "engine's front end", "output_processor.states"),
    "WeightUpdate": ("peak", "during a weight update", "reload_weights"),
    "SleepCycles": ("request_leak", "1 MiB more device memory after every sleep", "streams"),
}
VLLMS_OWN = {
    "SamplerWarmUp": "the engine warms its sampler up",
    "WeightUpdateWhileAwake": "the engine sets nothing aside for a weight update",
}


@pytest.fixture(scope="module")
def healthy(module_project):
    module_project.write("test_it.py", "from tests.engines.worker_cases import *")
    return module_project.update(device=DEVICE)


@pytest.fixture(scope="module")
def faulty(healthy, module_project):
    chosen = [f"test_it.py::{id_of(name)}" for name in (*FAULTS, "NeverSetAside")]
    return module_project.gate(*chosen, device=DEVICE, env={"FAULT": "1"})


def id_of(name):
    return f"test_worker[{name}]"


def alarms(run, name):
    verdicts = run.test(id_of(name))["verdicts"]
    return {v["check"]: v for v in verdicts if v["status"] in ("fail", "warn", "error")}


def about(size):
    return pytest.approx(size, abs=SEGMENT)


@pytest.mark.parametrize("name", sorted(CASES.keys() - VLLMS_OWN.keys()))
def test_a_healthy_worker_raises_no_alarm(healthy, name):
    assert (healthy.test(id_of(name))["outcome"], alarms(healthy, name)) == ("passed", {})


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_and_is_named(faulty, name):
    check, *phrases = FAULTS[name]
    verdict = faulty.verdict(id_of(name), check)
    assert verdict["status"] == "fail", verdict["message"]
    assert [phrase for phrase in phrases if phrase not in verdict["message"]] == [], verdict


@pytest.mark.parametrize(("name", "phrase"), VLLMS_OWN.items())
def test_what_vllm_never_budgets_for_warns_and_says_so(healthy, name, phrase):
    ((check, verdict),) = alarms(healthy, name).items()
    assert (check, verdict["status"]) == ("fraction", "warn")
    assert phrase in verdict["message"]


def test_a_default_fraction_is_read_again_after_the_profile_run(healthy):
    profile = healthy.instance(id_of("DefaultFraction"))
    assert (profile["fraction"], profile["budget_bytes"]) == (0.6, about(0.6 * 3 * GiB))


def test_a_cache_mapped_through_the_driver_is_counted_once(healthy):
    mapped, plain = (healthy.instance(id_of(name)) for name in ("Extensible", "SetAside"))
    assert (mapped["kv_cache_bytes"], mapped["kv_cache_blocks"]) == (500 * MiB, 500)
    assert mapped["outside_torch_bytes"] == plain["outside_torch_bytes"]
    assert mapped["peak_bytes"] - 500 * MiB == about(plain["peak_bytes"] - plain["kv_cache_bytes"])


def test_the_trial_kv_cache_of_the_graph_estimate_is_not_activation(healthy):
    assert healthy.instance(id_of("TrialKvCache"))["activation_bytes"] == about(ACTIVATION)


@pytest.mark.parametrize("name", ["PinnedSegment", "TemporaryInSleepPool", "EstimateTurnedOff"])
def test_what_an_engine_charges_itself_is_found_to_be_its_own(healthy, name):
    sizing = healthy.instance(id_of(name))["sizing"]
    assert sizing["others_before_bytes"] >= 300 * MiB
    assert sizing["charged_bytes"] == about(sizing["own_bytes"])


def test_a_runtime_started_before_the_probe_is_the_instances(healthy):
    early, usual = (healthy.instance(id_of(name)) for name in ("EarlyRuntime", "SetAside"))
    assert early["driver_bytes"] == usual["driver_bytes"] > SEGMENT
    assert early["sizing"]["others_before_bytes"] == about(usual["sizing"]["others_before_bytes"])


def test_graphs_are_measured_whatever_the_cache_held_before(healthy):
    assert healthy.instance(id_of("IdleCacheBeforeCapture"))["graph_bytes"] == about(GRAPHS)


def test_graphs_beyond_the_budget_are_shown_where_nothing_was_ever_set_aside(healthy, faulty):
    for run in (healthy, faulty):
        verdict = run.verdict(id_of("NeverSetAside"), "fraction")
        assert verdict["status"] == "pass"
        assert "of graphs, which end" in verdict["message"]
        assert "beyond it" in verdict["message"]


def test_a_neighbours_growth_is_seen_and_is_not_a_leak(healthy):
    requests = healthy.instance(id_of("GrowingNeighbour"))["requests"]
    assert max(requests["outside_torch_bytes"]) > requests["outside_torch_bytes"][0]
    assert requests["confirmed_outside_torch"] == 0


def test_sleep_and_weight_updates_are_phases_and_not_requests(healthy):
    profile = healthy.instance(id_of("WeightUpdate"))
    peaks = {phase["name"]: phase["peak_bytes"] for phase in profile["phases"]}
    assert peaks.keys() >= {"graph_capture", "sleep", "weight_update"}
    assert peaks["weight_update"] == about(profile["weights_bytes"] + 400 * MiB)
    assert profile["requests"]["count"] == 2
    assert healthy.verdict(id_of("WeightUpdate"), "sleep")["status"] == "pass"
    assert not healthy.instance(id_of("SleepCycles")).get("requests")


def test_a_workers_death_counts_though_the_test_saw_only_its_exit_code(project):
    source = """
        from tests.engines.look_alike import Worker, serve

        class Dying(Worker):
            def on_request(self, request):
                raise KeyError("no such block")

        def test_dies():
            serve(Dying)

        def test_wrong_text():
            serve(Worker)
            assert "Paris" == "Rome"
    """
    project.write("test_it.py", source)
    run = project.update("--memprofile-memory-only", device=DEVICE)
    assert run.outcomes() == {"test_dies": "failed", "test_wrong_text": "passed"}
    assert run.instance("test_dies")["died"] == "KeyError: 'no such block'"
