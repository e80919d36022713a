"""A user's tests of vLLM at full size, which run alike on a GPU and in a dry run."""

import pytest

from tests import full_size
from tests.kinds.requests import about_an_image, serve

ENGINES = {
    "small": ("Qwen/Qwen3-0.6B", {}),
    "dense": ("Qwen/Qwen3-8B", {}),
    "eager": ("Qwen/Qwen3-8B", {"enforce_eager": True}),
    "sleep": ("Qwen/Qwen3-0.6B", {"enforce_eager": True, "enable_sleep_mode": True}),
    "moe": ("Qwen/Qwen3-30B-A3B", {}),
    "mla": ("deepseek-ai/DeepSeek-V2-Lite", {}),
    "vision": ("Qwen/Qwen2.5-VL-7B-Instruct", {}),
}


@pytest.mark.parametrize("kind", ENGINES)
def test_engine(memprofile, monkeypatch, kind):
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "0")  # as in a dry run
    model, arguments = ENGINES[kind]
    folder = full_size.folder_of(model)
    engine = memprofile.vllm(
        folder, name="engine", process="separate", load_format="dummy", **arguments
    )
    if kind == "sleep":
        engine.sleep(1)
        engine.wake_up()
    serve(engine, about_an_image() if kind == "vision" else "Hello")
