"""The engines that the bugs need, at full width. Most have few layers, to start sooner."""

import pytest

from benchmarks.replay.request_bugs import ENGINES
from tests import full_size

EAGER = {"enforce_eager": True, "max_model_len": 8192}
QUANTISED = {"quantization": "ascend", **EAGER}
ONLY_STARTED = {
    "0.6b": ("Qwen/Qwen3-0.6B", 4, {"enforce_eager": True}),
    "8b": ("Qwen/Qwen3-8B", 4, {"enforce_eager": True}),
    "8b-lora": (
        "Qwen/Qwen3-8B",
        4,
        {"enforce_eager": True, "enable_lora": True, "max_loras": 32, "max_lora_rank": 64},
    ),
    **ENGINES,
}


@pytest.fixture
def start(memprofile):
    def start(model, name="engine", layers=None, **arguments):
        if layers:
            arguments["hf_overrides"] = {"num_hidden_layers": layers}
        folder = full_size.folder_of(model)
        return memprofile.vllm(folder, name=name, process="separate", **arguments)

    return start


def serve(engine, *prompts):
    def generate(llm):
        from vllm import SamplingParams

        for prompt in prompts or ["Hello"]:
            llm.generate(prompt, SamplingParams(max_tokens=2, ignore_eos=True), use_tqdm=False)

    engine.run(generate)


@pytest.mark.parametrize("kind", ONLY_STARTED)
def test_hello(start, kind):
    model, layers, arguments = ONLY_STARTED[kind]
    engine = start(model, layers=layers, **arguments)
    (engine.embed if arguments.get("runner") == "pooling" else engine.generate)("Hello")


def test_two_instances(start):
    for name, fraction in (("first", 0.2), ("second", 0.5)):
        serve(start("Qwen/Qwen3-0.6B", name, gpu_memory_utilization=fraction, **EAGER))


def test_experts_in_parallel(start):
    parallel = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "max_num_seqs": 2048}
    serve(start("Qwen/Qwen3-30B-A3B", layers=6, **parallel, **EAGER))


def test_deepseek_v4(start):
    serve(start("gdydems/DeepSeek-V4-Flash-w4a8-mtp", layers=4, **QUANTISED))


def test_mla_with_graphs(start):
    engine = start(
        "deepseek-ai/DeepSeek-V2-Lite",
        layers=6,
        max_model_len=65536,
        gpu_memory_utilization=0.5,
        compilation_config={"cudagraph_capture_sizes": [1, 16, 64, 128, 256]},
    )
    serve(engine, {"prompt_token_ids": [5] * 64000})


def test_sparse_attention(start):
    serve(start("vllm-ascend/DeepSeek-V3.2-W8A8-Pruning", **QUANTISED))


def test_hybrid(start):
    serve(start("Qwen/Qwen3-Next-80B-A3B-Instruct", layers=4, gpu_memory_utilization=0.3, **EAGER))


def test_images_of_many_sizes(start):
    from PIL import Image

    text = "<|vision_start|><|image_pad|><|vision_end|>What is this?"
    images = (Image.new("RGB", (side, side * 3 // 4)) for side in range(600, 2700, 300))
    engine = start("Qwen/Qwen2.5-VL-7B-Instruct", limit_mm_per_prompt={"video": 0}, **EAGER)
    serve(engine, *({"prompt": text, "multi_modal_data": {"image": image}} for image in images))


def test_sleep(start):
    cleanup = {"enabled": True, "sleep_mode_extra_cleanup": True}
    engine = start(
        "Qwen/Qwen3-8B",
        layers=4,
        tensor_parallel_size=2,
        enable_sleep_mode=True,
        additional_config={"weight_nz_mode": 0, "rl_config": cleanup},
        compilation_config={"cudagraph_capture_sizes": [1, 64]},
    )
    engine.sleep(1)
    engine.wake_up()
    serve(engine)
