"""Both original bugs on the real vllm-ascend, at full size, with no NPU: `make demo-ascend`."""

import pytest

from tests import full_size

pytest.importorskip("vllm_ascend")


def worker(name, with_bugs):
    return {"worker_cls": f"examples.ascend.bugs.{name}"} if with_bugs else {}


def test_the_vision_encoder_keeps_nothing_per_block(memprofile, with_bugs):
    engine = memprofile.vllm(
        full_size.folder_of("Qwen/Qwen2.5-VL-7B-Instruct"),
        process="separate",
        enforce_eager=True,
        max_model_len=16384,
        limit_mm_per_prompt={"image": 1, "video": 0},
        **worker("ProfilesWithAutograd", with_bugs),
    )

    layers = {stack.path: stack.layers for stack in engine.profile.stacks}
    assert layers["visual.blocks"] == 32


def test_two_instances_share_a_device(memprofile, with_bugs):
    model = full_size.folder_of("Qwen/Qwen3-0.6B")
    settings = {"process": "separate", "enforce_eager": True, "max_model_len": 512}
    small = memprofile.vllm(model, name="first", gpu_memory_utilization=0.3, **settings)
    large = memprofile.vllm(
        model,
        name="second",
        gpu_memory_utilization=0.6,
        **settings,
        **worker("SizesFromWholeDevice", with_bugs),
    )

    assert small.generate("Hello", use_tqdm=False)[0].outputs
    assert large.generate("Hello", use_tqdm=False)[0].outputs
