"""Engines are taken to their limits however a test starts, shares and ends them."""

import importlib.metadata

import pytest

from tests import full_size
from tests.project import Project

pytestmark = pytest.mark.ascend

SUITE = """
import os, pytest, torch
from vllm import LLM
from tests import full_size

MODEL = full_size.folder_of("Qwen/Qwen3-0.6B")
SMALL = dict(enforce_eager=True, hf_overrides={"num_hidden_layers": 3}, max_model_len=4096,
             max_num_batched_tokens=2048, max_num_seqs=8, gpu_memory_utilization=0.2)

def add_bias(llm):
    from vllm_ascend.attention.attention_v1 import AscendAttentionBackendImpl as Attention
    forward = Attention.forward
    def with_bias(self, layer, query, *args, **kwargs):
        bias = query.new_empty(16, len(query), len(query))
        return forward(self, layer, query, *args, **kwargs)
    Attention.forward = with_bias

def separate(fixture, **more):
    llm = fixture.vllm(MODEL, name="engine", process="separate", **SMALL, **more)
    llm.generate("Hello")
    return llm

def test_first(memprofile):
    separate(memprofile)

def test_alike(memprofile):
    llm = separate(memprofile)
    if os.environ.get("FAULT"):
        llm.run(add_bias)

@pytest.mark.memprofile(limits=False)
def test_left_alone(memprofile):
    separate(memprofile)

@pytest.fixture(scope="module")
def shared(memprofile_module):
    llm = memprofile_module.vllm(MODEL, name="shared", process="separate", **SMALL)
    if os.environ.get("FAULT"):
        llm.run(add_bias)
    return llm

@pytest.mark.parametrize("prompt", ["Hello", "Goodbye"])
def test_shared(shared, prompt):
    shared.generate(prompt)

def test_dropped():
    LLM(MODEL, **SMALL).generate("Hello")

def test_never_ended():
    global cached
    cached = LLM(MODEL, **{**SMALL, "max_num_seqs": 4})
    cached.generate("Hello")

def test_server():
    flags = [f"--{name}={value}".replace("'", '"') for name, value in list(SMALL.items())[1:]]
    with full_size.server(MODEL, "--enforce-eager", *flags) as complete:
        assert complete("Hello", tokens=2)["usage"]["completion_tokens"] == 2
"""
DRY = {"device": "virtual:910b3"}
EXERCISED = (
    "test_first",
    "test_shared[Goodbye]",
    "test_dropped",
    "test_never_ended",
    "test_server",
)


@pytest.fixture(scope="module")
def suite(module_project: Project):
    full_size.folder_of("Qwen/Qwen3-0.6B")
    module_project.write("test_engines.py", SUITE)
    return module_project


@pytest.fixture(scope="module")
def recorded(suite):
    return suite.gate("--memprofile-accept=the release has it", "--memprofile-dry-run", **DRY)


@pytest.mark.parametrize("test", EXERCISED)
def test_every_engine_reaches_its_limits(recorded, test):
    workload = recorded.instance(test)["workload"]
    reached = {each["what"]: each["reached"] for each in workload["reach"]}
    assert (reached["tokens in a step"], reached["tokens of context"]) == (2048, 4096)
    assert workload["left_out"] == {}
    assert [each["raised"] for each in workload["scenarios"] if each["raised"]] == []


def test_a_test_that_says_hello_is_judged_for_leaks(recorded):
    assert recorded.status == 0
    for test in ("test_first", "test_shared[Hello]"):
        for check in ("request_leak", "kv_leak", "step_peak"):
            assert recorded.verdict(test, check)["status"] == "pass"


def test_a_like_engine_is_not_exercised_again(recorded):
    first, second = (recorded.instance(test)["workload"] for test in ("test_first", "test_alike"))
    assert (first["state"], second["state"]) == ("run", "reused")
    assert first["scenarios"] == second["scenarios"]


def test_the_tests_own_figures_are_the_same_without_it(recorded):
    exercised, alone = (recorded.instance(test) for test in ("test_first", "test_left_alone"))
    assert alone["workload"] is None
    for figure in ("peak_bytes", "phases", "fragmentation_bytes", "outside_torch_bytes", "stacks"):
        assert exercised[figure] == alone[figure], figure
    assert exercised["teardown"]["left_bytes"] == alone["teardown"]["left_bytes"]


def test_a_fault_at_the_limits_fails_an_engine_of_its_own_and_a_shared_one(suite, recorded):
    chosen = ("-k", "first or alike or Goodbye", "--memprofile-dry-run")
    run = suite.gate(*chosen, env={"FAULT": "1"}, **DRY)
    assert run.status == 1
    assert run.failures("test_first") == set()
    for test in ("test_alike", "test_shared[Goodbye]"):
        verdict = run.verdict(test, "step_peak")
        assert verdict["status"] == "fail"
        assert "with_bias" in verdict["changes"][0]["line"]["function"]
        assert "llm.generate(prompts, params)" in verdict["message"]
    assert "FAILED at the limits of test_engines.py::test_shared[Goodbye]" in run.output


def test_a_sliding_window_reaches_a_context_that_is_longer_than_its_cache(project):
    source = """
        from tests import full_size

        def test_it(memprofile):
            window = dict(use_sliding_window=True, sliding_window=512, max_window_layers=0)
            layers = dict(num_hidden_layers=3, layer_types=["sliding_attention"] * 3)
            memprofile.vllm(
                full_size.folder_of("Qwen/Qwen3-0.6B"), hf_overrides=window | layers,
                enforce_eager=True, max_num_batched_tokens=512, max_num_seqs=4,
                num_gpu_blocks_override=64,
            ).generate("Hello")
    """
    project.write("test_it.py", source)
    run = project.gate("--memprofile-dry-run", "--memprofile-accept=it is small", **DRY)
    workload = run.instance("test_it")["workload"]
    assert [each["name"] for each in workload["scenarios"] if each["raised"]] == []
    assert {"what": "tokens of context", "reached": 40960, "limit": 40960} in workload["reach"]


def test_one_rank_sleeps_without_waiting_for_the_others(project):
    if importlib.metadata.version("vllm-ascend") == "0.23.0":
        pytest.skip("this release keeps its groups through a sleep")
    source = """
        from tests import full_size

        def test_it(memprofile):
            memprofile.vllm(
                full_size.folder_of("Qwen/Qwen3-0.6B"), hf_overrides={"num_hidden_layers": 3},
                enforce_eager=True, max_model_len=1024, max_num_seqs=4, tensor_parallel_size=2,
                enable_sleep_mode=True,
                additional_config={"rl_config": dict(enabled=True, sleep_mode_extra_cleanup=True)},
            ).generate("Hello")
    """
    project.write("test_it.py", source)
    flags = "--memprofile-dry-run", "--memprofile-one-rank", "--memprofile-accept=it is small"
    run = project.gate(*flags, device="virtual:910b3x2", timeout=300)
    assert run.instance("test_it")["workload"]["scenarios"][-1]["name"] == "sleep and wake"


def test_replicas_that_were_started_apart_reach_their_limits_together(project):
    source = """
        import multiprocessing, os
        from vllm import LLM
        from tests import full_size
        from tests.project import free_port

        def replica(rank, port):
            os.environ.update(VLLM_DP_RANK=str(rank), VLLM_DP_RANK_LOCAL=str(rank))
            os.environ.update(VLLM_DP_SIZE="2", VLLM_DP_MASTER_PORT=str(port))
            LLM(
                full_size.folder_of("Qwen/Qwen3-30B-A3B"), hf_overrides={"num_hidden_layers": 2},
                enforce_eager=True, max_model_len=512, max_num_batched_tokens=512, max_num_seqs=4,
                enable_expert_parallel=True,
            ).generate("Hello")

        def test_it():
            port = free_port()
            start = multiprocessing.get_context("spawn").Process
            replicas = [start(target=replica, args=(rank, port)) for rank in range(2)]
            for each in replicas:
                each.start()
            for each in replicas:
                each.join()
                assert each.exitcode == 0
    """
    project.write("test_it.py", source)
    flags = "--memprofile-dry-run", "--memprofile-accept=it is small"
    run = project.gate(*flags, device="virtual:a3x2", timeout=300)
    assert run.status == 0
    full = {"what": "tokens in a step", "reached": 512, "limit": 512}
    replicas = run.test("test_it")["instances"]
    assert [full in each["workload"]["reach"] for each in replicas] == [True, True]
