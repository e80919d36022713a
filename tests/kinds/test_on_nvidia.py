"""Each kind of model and of parallelism, at full size and with vLLM's default arguments.

`make gate-kinds-nvidia` runs this file twice in a dry run: to record baselines, and to gate.
"""

import pytest

from pytest_memprofile._data.sizes import GiB
from tests import full_size
from tests.kinds.requests import about_an_image, adapter_in, serve, weights

pytestmark = pytest.mark.newest

QWEN3_8B, ITS_EMBEDDINGS = 8.19e9, 2 * 151936 * 4096  # parameters


def test_dense(start):
    engine = start("Qwen/Qwen3-0.6B")
    serve(engine)
    assert weights(engine) == pytest.approx(0.596e9 * 2 / GiB, rel=0.02)
    assert engine.profile.graph_bytes > 0
    assert engine.profile.loader.skipped is None


def test_moe(start):
    engine = start("Qwen/Qwen3-30B-A3B")
    serve(engine)
    assert weights(engine) == pytest.approx(30.5e9 * 2 / GiB, rel=0.01)


def test_mla(start):
    engine = start("deepseek-ai/DeepSeek-V2-Lite")
    serve(engine)
    assert weights(engine) == pytest.approx(15.7e9 * 2 / GiB, rel=0.02)


def test_hybrid_linear_attention(start):
    serve(start("Qwen/Qwen3.5-4B"))


@pytest.mark.parametrize(("scheme", "bytes_each"), [("FP8", 1), ("AWQ", 0.5 + 2.5 / 128)])
def test_quantised(start, scheme, bytes_each):
    engine = start(f"Qwen/Qwen3-8B-{scheme}")
    serve(engine)
    expected = 2 * ITS_EMBEDDINGS + bytes_each * (QWEN3_8B - ITS_EMBEDDINGS)
    assert weights(engine) == pytest.approx(expected / GiB, rel=0.02)


def test_lora(start, tmp_path):
    serve(start("Qwen/Qwen3-0.6B", enable_lora=True), lora_request=adapter_in(tmp_path))


def test_speculative_decoding(start):
    draft = full_size.folder_of("Tengyunw/qwen3_8b_eagle3")
    eagle = {"method": "eagle3", "model": draft, "num_speculative_tokens": 3}
    serve(start("Qwen/Qwen3-8B", speculative_config=eagle))


def test_multimodal(start):
    engine = start("Qwen/Qwen2.5-VL-7B-Instruct")
    serve(engine, about_an_image())
    assert "visual.blocks" in {stack.path for stack in engine.profile.stacks}


def test_pooling(start):
    engine = start("Qwen/Qwen3-0.6B", runner="pooling")
    assert len(engine.embed("Hello", use_tqdm=False)[0].outputs.embedding) == 1024


def test_sleep(start):
    engine = start("Qwen/Qwen3-0.6B", enable_sleep_mode=True)
    engine.sleep(1)
    engine.wake_up()
    serve(engine)
    assert engine.profile.sleep.freed_bytes > engine.profile.kv_cache_bytes


@pytest.mark.parametrize("parallel", ["tensor", "pipeline"])
def test_parallel(start, parallel):
    engine = start("Qwen/Qwen3-8B", **{f"{parallel}_parallel_size": 2})
    serve(engine)
    assert [profile.device_info.index for profile in engine.profiles] == [0, 1]
    assert weights(engine) == pytest.approx(QWEN3_8B * 2 / GiB, rel=0.01)
