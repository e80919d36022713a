"""vLLM as it comes, through a day's ordinary work, raises no alarm."""

import importlib.metadata
import importlib.util

import pytest

from tests.engines.suites import write_suite

ON_NPU = importlib.util.find_spec("torch_npu") is not None
SUITE = """
def with_weights(folder):
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.from_pretrained(folder)
    config.vision_config.depth, config.vision_config.fullatt_block_indexes = 3, [2]
    AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    return folder

@pytest.fixture(scope="module")
def llm(memprofile_module, tmp_path_factory):
    model = with_weights(small_qwen2_5_vl(tmp_path_factory.mktemp("models")))
    return memprofile_module.vllm(model, enable_sleep_mode=True, **SETTINGS)

def generate(llm, prompts):
    llm.generate(prompts, SamplingParams(max_tokens=2), use_tqdm=False)

def test_text(llm):
    for number in range(20):
        generate(llm, f"Question {number}")

def test_images(llm):
    from PIL import Image

    prompt = "<|vision_start|><|image_pad|><|vision_end|>What is this?"
    for shade in range(40):
        image = Image.new("RGB", (224, 224), (shade, 0, 0))
        generate(llm, {"prompt": prompt, "multi_modal_data": {"image": image}})

def test_batch(llm):
    generate(llm, [f"Another question, number {number}" for number in range(96)])

def test_sleep(llm):
    for _ in range(8):
        llm.sleep(level=1)
        llm.wake_up()
    generate(llm, "Good morning")

def test_weight_update(llm):
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    llm.collective_rpc("reload_weights")
    llm.wake_up(tags=["kv_cache"])
    generate(llm, "Hello again")
    llm.close()
"""
# The checks that each test must have given something to judge.
JUDGED = {
    "test_text": {"neighbour", "fraction", "profile_covers_run", "request_leak", "kv_floor"},
    "test_images": {"fraction", "profile_covers_run", "request_leak"},
    "test_batch": {"fraction", "profile_covers_run", "request_leak"},
    "test_sleep": {"sleep", "request_leak"},
    "test_weight_update": {"fraction", "profile_covers_run", "peak", "teardown"},
}


@pytest.mark.parametrize(
    ("device", "settings"),
    [
        pytest.param(
            "virtual:4GiB",
            {},
            id="generic",
            marks=[pytest.mark.vllm, pytest.mark.slow],
        ),
        pytest.param(
            "virtual:910b3:4GiB",
            # vllm-ascend takes no new weights in its NZ layout, and has no float32 attention.
            {"additional_config": {"weight_nz_mode": 0}, "dtype": "bfloat16"},
            id="npu",
            marks=[pytest.mark.ascend, pytest.mark.skipif(not ON_NPU, reason="no torch_npu")],
        ),
    ],
)
def test_every_check_passes(project, device, settings):
    if "910b3" in device and importlib.metadata.version("vllm-ascend") == "0.23.0":
        pytest.skip("it cannot reload weights, and images fill a cache; see docs/vllm-ascend.md")
    write_suite(project, f"SETTINGS = {settings}\n{SUITE}")
    run = project.update("--tb=short", device=device)
    assert run.status == 0
    for test, checks in JUDGED.items():
        verdicts = run.test(test)["verdicts"]
        assert [v["message"] for v in verdicts if v["status"] not in ("pass", "not_measured")] == []
        assert checks <= {v["check"] for v in verdicts if v["status"] == "pass"}
    phases = {phase["name"] for phase in run.instance("test_weight_update")["phases"]}
    assert phases >= {"sleep", "weight_update"}
