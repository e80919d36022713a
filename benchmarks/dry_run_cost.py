"""What a dry run costs the host. Exits with 1 if a target is missed.

python -m benchmarks.dry_run_cost
"""

import json
import os
import platform
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.forked import ask
from pytest_memprofile._data.sizes import GiB
from pytest_memprofile._devices.spec import parse_device
from pytest_memprofile._engines.vllm.estimate.answer import Question

RESIDENT_TARGET = 4 * GiB


class Model(NamedTuple):
    name: str
    config: dict[str, object]
    ranks: int
    seconds_target: int


def llama(hidden: int, inner: int, layers: int) -> dict[str, object]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "vocab_size": 128256,
        "max_position_embeddings": 32768,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 128,
        "num_key_value_heads": 8,
    }


QWEN_VL = {
    **llama(3584, 18944, 28),
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "vocab_size": 152064,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
}
DEEPSEEK_R1 = {
    **llama(7168, 18432, 61),
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}
MODELS = (
    Model("Llama 8B", llama(4096, 14336, 32), 1, 30),
    Model("Qwen2.5-VL 7B", QWEN_VL, 1, 30),
    Model("Llama 70B", llama(8192, 28672, 80), 8, 60),
    Model("DeepSeek-R1", DEEPSEEK_R1, 8, 60),
)


def question_of(model: Model, parent: str) -> Question:
    folder = Path(parent, model.name)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model.config))
    device = parse_device("virtual:h200", dry_run=True)
    return Question((str(folder), f"--tensor-parallel-size={model.ranks}"), device)


def main() -> int:
    with tempfile.TemporaryDirectory() as parent:
        outcomes = ask([question_of(model, parent) for model in MODELS])
    print(f"On {len(os.sched_getaffinity(0))} {platform.machine()} cores.\n")
    print("| model | tensor parallel | weights per rank | time after imports | peak resident |")
    print("| --- " * 5 + "|")
    met = True
    for model, outcome in zip(MODELS, outcomes, strict=True):
        if outcome.estimate is None:
            sys.exit(f"{model.name}: {outcome.error}")
        met &= outcome.seconds < model.seconds_target and outcome.resident_bytes < RESIDENT_TARGET
        print(
            f"| {model.name} | {model.ranks} "
            f"| {outcome.estimate.ranks[0].weights_bytes / GiB:.1f} GiB "
            f"| {outcome.seconds:.0f} s (target {model.seconds_target}) "
            f"| {outcome.resident_bytes / GiB:.2f} GiB (target {RESIDENT_TARGET // GiB}) |"
        )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
