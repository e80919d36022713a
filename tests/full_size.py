"""Models at their published sizes, as folders with a config and no weights, for a dry run."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

from pytest_memprofile._simulation.models.folder import completed
from tests.project import ROOT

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
CONFIGS = {
    "Qwen/Qwen3-0.6B": qwen3(1024, 3072, 28, 16, tie_word_embeddings=True),
    "Qwen/Qwen3-8B": qwen3(4096, 12288, 36, 32),
    "Qwen/Qwen3-30B-A3B": qwen3(2048, 6144, 48, 32, **_EXPERTS),
    "Qwen/Qwen2.5-VL-7B-Instruct": QWEN2_5_VL_7B,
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
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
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
