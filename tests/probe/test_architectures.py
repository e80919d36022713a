"""transformers' models pass healthy and fail with retention put in, with no settings for any."""

import pytest
import torch
import transformers as hf

from pytest_memprofile._data.figures import figures_of
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._verdicts import judge
from tests.gallery.toys import KiB, after_each, block_of

TEXT = {"vocab_size": 500, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
WIDE = {**TEXT, "intermediate_size": 128}
DECODER = {**WIDE, "num_key_value_heads": 2}
BOTH = {
    f"{side}_{key}": 4 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")
}

ids = torch.arange(64)[None]
tokens = {"input_ids": ids}
image = {"pixel_values": torch.rand(1, 3, 224, 224)}
sound = {"input_features": torch.rand(1, 80, 200), "decoder_input_ids": ids}

# A config, its input, and the class of the layers that get the fault.
ARCHITECTURES = {
    "bert": (lambda: hf.BertConfig(**WIDE), tokens, "BertLayer"),
    "albert": (lambda: hf.AlbertConfig(**WIDE), tokens, "AlbertLayerGroup"),
    "gpt2": (lambda: hf.GPT2Config(**TEXT), tokens, "GPT2Block"),
    "llama": (lambda: hf.LlamaConfig(**DECODER), tokens, "LlamaDecoderLayer"),
    "qwen3": (lambda: hf.Qwen3Config(**DECODER), tokens, "Qwen3DecoderLayer"),
    "mixtral": (lambda: hf.MixtralConfig(**DECODER), tokens, "MixtralDecoderLayer"),
    "mamba": (lambda: hf.MambaConfig(**TEXT), tokens, "MambaBlock"),
    "t5": (lambda: hf.T5Config(**TEXT), {**tokens, "decoder_input_ids": ids}, "T5Block"),
    "whisper": (
        lambda: hf.WhisperConfig(d_model=64, max_source_positions=100, **BOTH),
        sound,
        "WhisperDecoderLayer",
    ),
    "vit": (lambda: hf.ViTConfig(**WIDE), image, "ViTLayer"),
    "clip": (lambda: hf.CLIPVisionConfig(**WIDE), image, "CLIPEncoderLayer"),
    "swin": (lambda: hf.SwinConfig(embed_dim=24), image, "SwinLayer"),
    "resnet": (
        lambda: hf.ResNetConfig(hidden_sizes=[32, 64, 128, 256]),
        image,
        "ResNetBottleNeckLayer",
    ),
    "convnext": (lambda: hf.ConvNextConfig(hidden_sizes=[16, 32, 64, 128]), image, "ConvNextLayer"),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_healthy_passes_and_retention_fails(watch, name):
    config, inputs, layer_class = ARCHITECTURES[name]
    model = hf.AutoModel.from_config(config()).eval()
    run = torch.no_grad()(lambda: model(**inputs))
    baselines = {"watched": figures_of(watch(model, run))}

    def failures():
        return {
            v.check: v.message for v in judge([watch(model, run)], baselines, Policy()) if v.fails
        }

    assert failures() == {}
    model.hoard = []
    layers = [module for module in model.modules() if type(module).__name__ == layer_class]
    after_each(layers, lambda layer, output: model.hoard.append(block_of(64 * KiB)))
    assert "a reference is held by hoard[...]" in failures()["layer_growth"]


@pytest.mark.parametrize("name", ["bert", "albert", "vit", "swin", "resnet", "convnext"])
def test_an_encoder_keeps_nothing_whatever_its_widths(watch, name):
    config, inputs, _ = ARCHITECTURES[name]
    model = hf.AutoModel.from_config(config()).eval()
    stacks = watch(model, torch.no_grad()(lambda: model(**inputs))).stacks
    assert {stack.growth_bytes_per_layer for stack in stacks} == {0}


def test_a_decoders_own_cache_is_measured_to_the_byte(watch):
    model = hf.AutoModel.from_config(hf.LlamaConfig(**DECODER)).eval()
    (stack,) = watch(model, torch.no_grad()(lambda: model(ids))).stacks
    assert stack.growth_bytes_per_layer == 2 * 64 * 32 * 4  # keys and values, tokens, width, fp32
    assert "past_key_values" in stack.kept[0].holder
