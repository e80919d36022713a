"""Each kind of model and of parallelism, at full size and with vllm-ascend's default arguments.

`make gate-kinds` runs this file twice in a dry run: to record baselines, and to gate.
"""

import pytest

from pytest_memprofile._data.sizes import GiB
from tests import full_size
from tests.kinds.requests import about_an_image, adapter_in, serve, weights

pytestmark = pytest.mark.ascend

# The most that these models' context windows leave room for is not what is under test.
SHORTER = {"max_model_len": 8192}
QUANTISED = {"quantization": "ascend", **SHORTER}


def test_dense(start):
    engine = start("Qwen/Qwen3-0.6B")
    serve(engine)
    assert weights(engine) == pytest.approx(0.596e9 * 2 / GiB, rel=0.04)  # with rotary tables
    assert engine.profile.graph_bytes > 0
    assert engine.profile.fragmentation_bytes is not None


def test_moe_expert_parallel(start):
    engine = start("Qwen/Qwen3-30B-A3B", tensor_parallel_size=2, enable_expert_parallel=True)
    serve(engine)
    assert [profile.device_info.index for profile in engine.profiles] == [0, 1]
    assert weights(engine) == pytest.approx(30.5e9 * 2 / GiB, rel=0.01)


def test_mla(start):
    engine = start("deepseek-ai/DeepSeek-V2-Lite")
    serve(engine)
    assert weights(engine) == pytest.approx(15.7e9 * 2 / GiB, rel=0.02)


def test_sparse_attention(start):
    serve(start("vllm-ascend/DeepSeek-V3.2-W8A8-Pruning", tensor_parallel_size=2, **QUANTISED))


def test_hybrid_linear_attention(start):
    serve(start("Qwen/Qwen3.5-4B"))


def test_multimodal(start):
    engine = start("Qwen/Qwen2.5-VL-7B-Instruct")
    serve(engine, about_an_image())
    assert "visual.blocks" in {stack.path for stack in engine.profile.stacks}


def test_w8a8(start):
    engine = start("vllm-ascend/Qwen3-8B-W8A8", quantization="ascend")
    serve(engine)
    assert 8.2e9 / GiB < weights(engine) < 0.75 * 8.2e9 * 2 / GiB


def test_w4a8(start):
    experts = {"tensor_parallel_size": 4, "enable_expert_parallel": True}
    serve(start("gdydems/DeepSeek-V4-Flash-w4a8-mtp", **experts, **QUANTISED))


def test_speculative_decoding(start):
    draft = full_size.folder_of("Tengyunw/qwen3_8b_eagle3")
    eagle = {"method": "eagle3", "model": draft, "num_speculative_tokens": 3}
    serve(start("Qwen/Qwen3-8B", speculative_config=eagle))


def test_lora(start, tmp_path):
    engine = start("Qwen/Qwen3-0.6B", enable_lora=True)
    serve(engine, lora_request=adapter_in(tmp_path))


def test_pooling(start):
    engine = start("Qwen/Qwen3-0.6B", runner="pooling")
    assert len(engine.embed("Hello", use_tqdm=False)[0].outputs.embedding) == 1024


def test_sleep(start):
    engine = start(
        "Qwen/Qwen3-0.6B", enable_sleep_mode=True, additional_config={"weight_nz_mode": 0}
    )
    engine.sleep(1)
    engine.wake_up()
    serve(engine)
    assert engine.profile.sleep.freed_bytes > engine.profile.kv_cache_bytes


def test_tensor_parallel(start):
    engine = start("Qwen/Qwen3-8B", tensor_parallel_size=2)
    serve(engine)
    assert weights(engine) == pytest.approx(8.19e9 * 2 / GiB, rel=0.01)
    assert all(profile.outside_torch_bytes > profile.driver_bytes for profile in engine.profiles)


def test_pipeline_parallel(start):
    engine = start("Qwen/Qwen3-8B", pipeline_parallel_size=2)
    serve(engine)
    assert weights(engine) == pytest.approx(8.19e9 * 2 / GiB, rel=0.01)


def test_data_parallel_server():
    """`vllm.LLM` has no data parallel of its own, so this one is observed in `vllm serve`."""
    model = full_size.folder_of("Qwen/Qwen3-0.6B")
    with full_size.server(model, "--data-parallel-size=2") as complete:
        assert complete("Hello", tokens=4)["usage"]["completion_tokens"] == 4
