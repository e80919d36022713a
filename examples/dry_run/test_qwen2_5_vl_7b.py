"""The per-layer growth bug at the size where it was found, on a machine with no accelerator.

    pytest examples/dry_run --memprofile --memprofile-dry-run --memprofile-device virtual:80GiB

That passes. With --with-bugs it fails `layer_growth`, and on virtual:32GiB it also names the
block at which memory ran out.
"""

import json

import pytest

pytest.importorskip("vllm")

# The sizes of Qwen/Qwen2.5-VL-7B-Instruct. With access to the hub, that id does as well.
CONFIG = {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "torch_dtype": "bfloat16",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 128000,
    "tie_word_embeddings": False,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {
        "depth": 32,
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "out_hidden_size": 3584,
    },
}
PROCESSOR = {
    "processor_class": "Qwen2_5_VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "min_pixels": 4 * 28 * 28,
    "max_pixels": 16384 * 28 * 28,  # 65,536 patches
}


@pytest.fixture
def model(request, tmp_path):
    if not request.config.getoption("--memprofile-dry-run"):
        pytest.skip("a 7B model needs --memprofile-dry-run")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return str(tmp_path)


def test_profile_run_keeps_nothing_per_block(model, memprofile, with_bugs, monkeypatch):
    if with_bugs:
        from examples.bugs import profile_with_autograd

        profile_with_autograd(monkeypatch)

    engine = memprofile.vllm(
        model,
        name="qwen2.5-vl-7b",
        gpu_memory_utilization=0.9,
        max_model_len=16384,
        max_num_batched_tokens=16384,
        max_num_seqs=8,
        limit_mm_per_prompt={"image": 1, "video": 0},
        enforce_eager=True,
    )

    layers = {stack.path: stack.layers for stack in engine.profile.stacks}
    assert layers["visual.blocks"] == 32
