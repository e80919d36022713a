"""Models at their published sizes, as folders with a config and no weights, for a dry run."""

import contextlib
import json
import subprocess
import sys
import time
import urllib.request

import pytest

from pytest_memprofile._simulation.models.folder import completed
from tests.project import ROOT, free_port

PUBLISHED = ROOT.parent / "shared/models"
WRITTEN = ROOT / ".tools/models"  # the path is part of the key of vLLM's compile cache


def qwen3(hidden, inner, layers, heads, **rest):
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "torch_dtype": "bfloat16",
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": False,
        **rest,
    }


_EXPERTS = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN2_5_VL_7B = {
    **qwen3(3584, 18944, 28, 28, num_key_value_heads=4),
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "vocab_size": 152064,
    "max_position_embeddings": 128000,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_start_token_id": 151652,
    "vision_end_token_id": 151653,
    "image_token_id": 151655,
    "video_token_id": 151656,
    "vision_config": {
        "depth": 32,
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "out_hidden_size": 3584,
    },
}
_DEEPSEEK = {
    "torch_dtype": "bfloat16",
    "max_position_embeddings": 163840,
    "tie_word_embeddings": False,
    "moe_layer_freq": 1,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096},
}
DEEPSEEK_V2_LITE = _DEEPSEEK | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
}
# The rest of these two is what their config classes assume.
DEEPSEEK_V3_2_PRUNED = _DEEPSEEK | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "num_hidden_layers": 3,
    "first_k_dense_replace": 2,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 2048,
}
DEEPSEEK_V4_FLASH = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 43,
    "topk_method": "noaux_tc",
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}
QWEN3_5_4B = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "tie_word_embeddings": True,
    "text_config": {
        "dtype": "bfloat16",
        "tie_word_embeddings": True,
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "full_attention_interval": 4,
        "mamba_ssm_dtype": "float32",
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10**7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    },
    "vision_start_token_id": 248053,
    "vision_end_token_id": 248054,
    "image_token_id": 248056,
    "video_token_id": 248057,
    "vision_config": {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_heads": 16,
        "patch_size": 16,
        "out_hidden_size": 2560,
        "deepstack_visual_indexes": [],
    },
}
QWEN3_8B, QWEN3_0_6B = qwen3(4096, 12288, 36, 32), qwen3(1024, 3072, 28, 16)
_EAGLE3 = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_AWQ = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 128, "zero_point": True}
QWEN2_VL_7B = QWEN2_5_VL_7B | {
    "architectures": ["Qwen2VLForConditionalGeneration"],
    "model_type": "qwen2_vl",
    "vision_config": {"hidden_size": 3584},
}
CONFIGS = {
    "Qwen/Qwen3-0.6B": QWEN3_0_6B | {"tie_word_embeddings": True},
    "Qwen/Qwen3-8B": QWEN3_8B,
    "Qwen/Qwen3-8B-FP8": QWEN3_8B | {"quantization_config": _FP8},
    "Qwen/Qwen3-8B-AWQ": QWEN3_8B | {"quantization_config": _AWQ, "torch_dtype": "float16"},
    "Qwen/Qwen3-30B-A3B": qwen3(2048, 6144, 48, 32, **_EXPERTS),
    "Qwen/Qwen2.5-VL-7B-Instruct": QWEN2_5_VL_7B,
    "Qwen/Qwen2-VL-7B-Instruct": QWEN2_VL_7B,
    "Qwen/Qwen3.5-4B": QWEN3_5_4B,
    "Tengyunw/qwen3_8b_eagle3": qwen3(4096, 12288, 1, 32, draft_vocab_size=32000, **_EAGLE3),
    "deepseek-ai/DeepSeek-V2-Lite": DEEPSEEK_V2_LITE,
    # A dry run takes ModelSlim's usual recipe from these names.
    "vllm-ascend/Qwen3-8B-W8A8": QWEN3_8B,
    "vllm-ascend/DeepSeek-V3.2-W8A8-Pruning": DEEPSEEK_V3_2_PRUNED,
    "gdydems/DeepSeek-V4-Flash-w4a8-mtp": DEEPSEEK_V4_FLASH,
}


def folder_of(model):
    """Written out if its sizes are known here, and otherwise the published config, or a skip."""
    if model in CONFIGS:
        folder = WRITTEN / model
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(CONFIGS[model]))
        return str(completed(folder))
    if not (PUBLISHED / model).is_dir():
        pytest.skip(f"the config of {model} is not in {PUBLISHED}")
    return str(PUBLISHED / model)


@contextlib.contextmanager
def server(model, *flags, seconds=600):
    """Runs `vllm serve` on loopback, and gives a function that asks it for a completion."""
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    process = subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}"])
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(prompt, tokens):
        body = json.dumps({"prompt": prompt, "max_tokens": tokens, "ignore_eos": True}).encode()
        url, headers = (
            f"http://127.0.0.1:{port}/v1/completions",
            {"Content-Type": "application/json"},
        )
        return json.load(direct.open(urllib.request.Request(url, body, headers), timeout=seconds))

    try:
        deadline = time.monotonic() + seconds
        while True:
            assert process.poll() is None, "the server ended"
            assert time.monotonic() < deadline, "the server did not start"
            with contextlib.suppress(OSError):
                direct.open(f"http://127.0.0.1:{port}/health", timeout=5)
                break
            time.sleep(0.5)
        yield complete
    finally:
        process.terminate()
        process.wait(120)
