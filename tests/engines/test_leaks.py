"""Leaks and look-alikes of leaks, in real vLLM on the generic device."""

import pytest

from tests.engines.suites import write_suite

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

SUITE = """
import functools

EITHER = pytest.mark.parametrize("fault", [False, True], ids=["healthy", "faulty"])
ONE_TOKEN = dict(sampling_params=SamplingParams(max_tokens=1), use_tqdm=False)

@EITHER
def test_front_end_apart(qwen3, monkeypatch, fault):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # safe before the first operator
    llm = LLM(qwen3, **SMALL)
    seen = llm.llm_engine.output_processor.seen = {}
    for number in range(24):
        llm.generate(f"Question {number}", **ONE_TOKEN)
        seen[number if fault else 0] = bytearray(256 * 1024)
    llm.llm_engine.engine_core.shutdown()

@EITHER
def test_batch(memprofile, qwen3, monkeypatch, fault):
    from vllm.v1.core.sched.scheduler import Scheduler

    free = Scheduler._free_request

    def remember(scheduler, request, *args, **kwargs):
        vars(scheduler).setdefault("done", {})[fault and request.request_id] = bytearray(2**17)
        return free(scheduler, request, *args, **kwargs)

    monkeypatch.setattr(Scheduler, "_free_request", remember)
    llm = memprofile.vllm(qwen3, name="llm", **{**SMALL, "max_num_seqs": 96})
    llm.generate([f"Question {number}" for number in range(96)], **ONE_TOKEN)
    capacity = llm.run(lambda llm: llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens)
    assert llm.profile.kv_cache_tokens == capacity

@EITHER
def test_processor_cache(memprofile, tmp_path, monkeypatch, fault):
    from PIL import Image
    from vllm.multimodal.cache import MultiModalCache

    if fault:  # it counts entries, and not their bytes
        monkeypatch.setattr(MultiModalCache, "get_item_size", classmethod(lambda *_, **__: 1))
    shallow = {"vision_config": {"depth": 3, "fullatt_block_indexes": [2]}}
    settings = {**SMALL, **ONE_IMAGE, "hf_overrides": shallow, "mm_processor_cache_gb": 0.004}
    llm = memprofile.vllm(small_qwen2_5_vl(tmp_path), name="llm", **settings)
    for shade in range(24):
        image = {"image": Image.new("RGB", (224, 224), (shade, 0, 0))}
        prompt = "<|vision_start|><|image_pad|><|vision_end|>What is this?"
        llm.generate({"prompt": prompt, "multi_modal_data": image}, **ONE_TOKEN)

def test_lora(memprofile, qwen3):
    with pytest.raises(Exception, match="no kernels for LoRA adapters; leave enable_lora off"):
        memprofile.vllm(qwen3, enable_lora=True, **SMALL)

def test_kept_by_vllm(qwen3, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    llm = LLM(qwen3, **{**SMALL, "gpu_memory_utilization": 0.2})
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(())})
    llm.llm_engine.engine_core.shutdown()

def test_kept_by_a_new_cache(memprofile, qwen3, monkeypatch):
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    cached = functools.cache(lambda model: 1)
    Qwen3ForCausalLM.remembered = cached  # for good, so it is the last test
    memprofile.vllm(qwen3, name="llm", **SMALL).apply_model(lambda model: model.remembered())
"""


@pytest.fixture(scope="module")
def run(module_project):
    write_suite(module_project, SUITE)
    return module_project.check("-rA", "--tb=short", "--show-capture=no")


@pytest.mark.parametrize(
    ("test", "phrases"),
    [
        ("test_front_end_apart", ["front end keeps", "front_end.output_processor.seen"]),
        ("test_batch", ["more host memory", "scheduler.done"]),
        ("test_processor_cache", ["more host memory", "engine_core.mm_receiver_cache"]),
    ],
)
def test_the_leak_fails_and_its_healthy_twin_passes(run, test, phrases):
    assert run.passed(rf"{test}\[healthy\]")
    assert run.verdict(f"{test}[healthy]", "request_leak")["status"] == "pass"
    verdict = run.verdict(f"{test}[faulty]", "request_leak")
    assert verdict["status"] == "fail"
    assert [phrase for phrase in phrases if phrase not in verdict["message"]] == []


def test_lora_is_refused_by_name(run):
    assert run.passed("test_lora")


def test_what_vllm_itself_keeps_is_told_from_a_new_leak(run):
    known, new = (run.verdict(f"test_kept_by_{by}", "teardown") for by in ("vllm", "a_new_cache"))
    assert (known["status"], new["status"]) == ("warn", "fail")
    assert "the engine itself" in known["message"]
    assert "LAYERWISE_INFO" in known["message"]
    assert "Qwen3ForCausalLM.remembered" in new["message"]
