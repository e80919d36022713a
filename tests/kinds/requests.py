"""What each kind of engine is asked."""

import json

from pytest_memprofile._data.sizes import GiB


def serve(engine, prompt="Hello", **options):
    def generate(llm):
        from vllm import SamplingParams

        four = SamplingParams(max_tokens=4, ignore_eos=True)
        return len(llm.generate(prompt, four, use_tqdm=False, **options)[0].outputs[0].token_ids)

    assert engine.run(generate) == 4


def weights(engine):
    return sum(profile.sizing.engine_figures["weights"] for profile in engine.profiles) / GiB


def adapter_in(tmp_path):
    """For Qwen3-0.6B."""
    import numpy as np
    from safetensors.numpy import save_file
    from vllm.lora.request import LoRARequest

    adapter, layer = tmp_path / "adapter", "base_model.model.model.layers.0.self_attn.q_proj"
    adapter.mkdir()
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    shapes = {f"{layer}.lora_A.weight": (8, 1024), f"{layer}.lora_B.weight": (2048, 8)}
    tensors = {name: np.zeros(shape, np.float16) for name, shape in shapes.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    return LoRARequest("adapter", 1, str(adapter))


def about_an_image():
    from PIL import Image

    text = "<|vision_start|><|image_pad|><|vision_end|>What is this?"
    return {"prompt": text, "multi_modal_data": {"image": Image.new("RGB", (448, 448))}}
