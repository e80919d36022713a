"""Engines started through the fixture, in the ways that change how they are measured."""

import pytest

from tests.engines.suites import write_suite

pytestmark = pytest.mark.vllm

SUITE = """
def test_blocks_with_the_probe_off(qwen3, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("MEMPROFILE_PROBE", "")
    llm = LLM(qwen3, **SMALL)
    open("blocks", "w").write(str(llm.llm_engine.vllm_config.cache_config.num_gpu_blocks))
    llm.llm_engine.engine_core.shutdown()

@pytest.fixture(scope="class")
def shared(memprofile_module, qwen3):
    with memprofile_module.vllm(qwen3, **SMALL) as llm:
        yield llm

class TestShared:
    def test_long_prompt(self, shared): ask(shared, {"prompt_token_ids": [7] * 250})
    def test_short_prompt(self, shared): ask(shared)

def test_stated_kv_cache(memprofile, qwen3):
    ask(memprofile.vllm(qwen3, kv_cache_memory_bytes=96 * 2**20, **SMALL))

def test_out_of_memory_part_way(memprofile, tmp_path, monkeypatch):
    from examples.bugs import profile_with_autograd

    profile_with_autograd(monkeypatch)
    memprofile.start(torch.empty, 1800 * 2**20, dtype=torch.uint8, name="ballast")
    small = {**SMALL, **ONE_IMAGE, "gpu_memory_utilization": 0.1}
    memprofile.vllm(small_qwen2_5_vl(tmp_path), name="vl", **small)

def test_unrecognised_worker(qwen3, monkeypatch):
    from vllm.v1.worker import gpu_worker, worker_base

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    for worker in (gpu_worker.Worker, worker_base.WorkerBase):
        monkeypatch.delattr(worker, "get_model")
    LLM(qwen3, **SMALL)
"""


@pytest.fixture(scope="module")
def run(module_project):
    write_suite(module_project, SUITE)
    return module_project.check("--tb=short", "--show-capture=no")


def test_the_probe_does_not_change_the_kv_cache(run, module_project):
    assert "test_blocks_with_the_probe_off" not in run.outcomes()  # so it really was off
    unobserved = int((module_project.path / "blocks").read_text())
    assert run.instance("test_long_prompt")["kv_cache_blocks"] == unobserved > 0


def test_a_shared_engines_start_up_is_judged_once(run):
    assert run.failures("test_long_prompt") == run.failures("test_short_prompt") == set()
    statuses = [run.verdict(f"test_{n}_prompt", "neighbour")["status"] for n in ("long", "short")]
    assert statuses == ["pass", "not_measured"]
    long, short = (run.instance(f"test_{n}_prompt")["phases"][-1] for n in ("long", "short"))
    assert long["peak_bytes"] > short["peak_bytes"]


def test_a_stated_kv_cache_replaces_the_fraction(run):
    assert run.failures("test_stated_kv_cache") == set()
    verdict = run.verdict("test_stated_kv_cache", "fraction")
    assert (verdict["status"], verdict["measured_bytes"]) == ("pass", 96 * 2**20)


def test_running_out_of_memory_part_way_keeps_the_diagnosis(run):
    assert ("layer_growth", "vl") in run.failures("test_out_of_memory_part_way")
    message = run.verdict("test_out_of_memory_part_way", "layer_growth", "vl")["message"]
    for phrase in (
        "in visual.blocks.",
        "OutOfMemoryError",
        "autograd is recording",
        "norm1.weight",
    ):
        assert phrase in message
    assert "autograd is recording" in run.output


def test_a_worker_that_the_probe_does_not_know_is_an_error(run):
    verdict = run.verdict("test_unrecognised_worker", "measurement")
    assert (run.test("test_unrecognised_worker")["outcome"], verdict["status"]) == (
        "failed",
        "error",
    )
    assert "get_model" in verdict["message"]


@pytest.mark.slow
def test_a_compiled_model_stays_compiled_and_its_layers_are_measured(project):
    write_suite(
        project,
        """
        def test_it(memprofile, qwen3):
            llm = memprofile.vllm(qwen3, compilation_config={"mode": 3}, **SMALL)
            ask(llm)
            assert llm.apply_model(lambda model: model.model.compiled) == [True]
        """,
    )
    run = project.check()
    assert run.status == 0
    assert [stack["layers"] for stack in run.instance("test_it")["stacks"]][:1] == [6]
    assert run.verdict("test_it", "fraction")["status"] == "pass"


@pytest.mark.slow
def test_smolvlm_passes_healthy_and_fails_with_retention(project):
    write_suite(
        project,
        """
        def test_it(memprofile):
            from PIL import Image

            worker = "tests.gallery.workers." + os.environ.get("WORKER", "Healthy")
            llm = memprofile.vllm(
                SMOLVLM, name="vlm", worker_cls=worker, dtype="float32",
                max_model_len=512, max_num_batched_tokens=512, max_num_seqs=1,
                gpu_memory_utilization=0.8, limit_mm_per_prompt={"image": 1},
                mm_processor_kwargs={"size": {"longest_edge": 1024}},
            )
            prompt = "<|im_start|>User:<image>What colour is this?<end_of_utterance>\\\\nAssistant:"
            image = {"image": Image.new("RGB", (1024, 512), "red")}
            assert "red" in ask(llm, {"prompt": prompt, "multi_modal_data": image}).lower()
        """,
    )
    assert project.update().status == 0
    assert project.gate().status == 0
    faulty = project.gate(env={"WORKER": "OutputOnEveryLayer"})
    message = faulty.verdict("test_it", "layer_growth")["message"]
    assert ("layer_growth", "vlm") in faulty.failures("test_it")
    assert "vision_model.encoder.layers" in message
    assert "text_model.layers" in message


def test_a_hybrid_caches_capacity_counts_a_window_as_vllm_does():
    from types import SimpleNamespace as Some

    import torch
    from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheGroupSpec, SlidingWindowSpec

    from pytest_memprofile._engines.vllm.releases import kv_cache_tokens

    layer = {"block_size": 16, "num_kv_heads": 1, "head_size": 64, "dtype": torch.float16}
    specs = FullAttentionSpec(**layer), SlidingWindowSpec(**layer, sliding_window=64)
    cache = Some(kv_cache_groups=[KVCacheGroupSpec(["layer"], spec) for spec in specs])
    config = Some(
        model_config=Some(max_model_len=4096),
        scheduler_config=Some(max_num_batched_tokens=64),
        max_in_flight_tokens=64,
        parallel_config=Some(decode_context_parallel_size=1, prefill_context_parallel_size=1),
    )
    # A full request takes 256 blocks, and 9 for its window and the batch that moves it on.
    assert kv_cache_tokens(config, cache, blocks=2 * (256 + 9)) == 2 * 4096
