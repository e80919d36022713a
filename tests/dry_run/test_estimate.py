"""`memprofile estimate`, against sizes worked out by hand from the configs."""

import json
import subprocess
import sys

import pytest

from benchmarks.dry_run_cost import llama
from benchmarks.forked import ask
from pytest_memprofile._data.sizes import GiB, MiB
from pytest_memprofile._devices.spec import parse_device
from pytest_memprofile._engines.vllm.ascend.modelslim import scheme_of
from pytest_memprofile._engines.vllm.command_lines import split_pasted
from pytest_memprofile._engines.vllm.estimate.answer import Question

HIDDEN, INNER, LAYERS, VOCABULARY, KV_WIDTH, EXPERTS = 4096, 14336, 8, 128256, 1024, 8
DENSE = llama(HIDDEN, INNER, LAYERS)
MIXTURE = {
    **DENSE,
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": 2,
}
EMBEDDINGS = 2 * VOCABULARY * HIDDEN
ATTENTION = LAYERS * 2 * HIDDEN * (HIDDEN + KV_WIDTH)
MLP = LAYERS * 3 * HIDDEN * INNER


def quantised(**scheme):
    return {**DENSE, "torch_dtype": "float16", "quantization_config": scheme}


BFLOAT16 = {"torch_dtype": "bfloat16"}
FOUR_BITS = {"bits": 4, "group_size": 128}
WEIGHTS = {  # the config, vLLM's arguments, and the bytes on a rank
    "two ranks": (DENSE, ["-tp=2"], EMBEDDINGS + ATTENTION + MLP),
    "experts": (MIXTURE, [], 2 * (EMBEDDINGS + ATTENTION + EXPERTS * MLP)),
    "expert parallel": (
        MIXTURE,
        ["-tp=2", "--enable-expert-parallel"],
        EMBEDDINGS + ATTENTION + EXPERTS * MLP,
    ),
    "fp8": (
        quantised(quant_method="fp8", activation_scheme="dynamic"),
        [],
        2 * EMBEDDINGS + ATTENTION + MLP,
    ),
    "fp8 while loading": (DENSE, ["--quantization=fp8"], 2 * EMBEDDINGS + ATTENTION + MLP),
    "fp8 with an fp8 KV cache": (
        quantised(quant_method="fp8", activation_scheme="static") | BFLOAT16,
        ["--kv-cache-dtype=fp8"],
        2 * EMBEDDINGS + ATTENTION + MLP,
    ),
    "fp8 in blocks, for DeepGEMM": (
        quantised(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
        | BFLOAT16,
        ["--linear-backend=deep_gemm"],
        2 * EMBEDDINGS + ATTENTION + MLP,
    ),
    "a parser that needs the real tokenizer": (
        DENSE,
        ["--reasoning-parser=deepseek_r1"],
        2 * (EMBEDDINGS + ATTENTION + MLP),
    ),
    "awq": (
        quantised(quant_method="awq", zero_point=True, version="gemm", **FOUR_BITS),
        [],
        2 * EMBEDDINGS + (ATTENTION + MLP) * (0.5 + 2.5 / 128),
    ),
    "gptq": (
        quantised(quant_method="gptq", sym=True, desc_act=False, **FOUR_BITS),
        [],
        2 * EMBEDDINGS + (ATTENTION + MLP) * (0.5 + 2 / 128),
    ),
}
SMALL = llama(1024, 4096, 2) | {"max_position_embeddings": 2**21}
ENCODER = {
    "architectures": ["BertModel"],
    "model_type": "bert",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 2,
}
HYBRID = {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 4,
    "num_experts": 16,
}
OTHERS = {
    "pipeline": (DENSE, ["-pp=2", "-tp=2"]),
    "replicas": (MIXTURE, ["-dp=2", "--enable-expert-parallel"]),
    "adapters": (DENSE, ["--enable-lora", "--max-loras=4", "--max-lora-rank=64"]),
    "a KV connector": (
        DENSE,
        ['--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_both"}'],
    ),
    "encoder only": (ENCODER, []),
    "hybrid with a draft": (
        HYBRID,
        ['--speculative-config={"method": "mtp", "num_speculative_tokens": 2}'],
    ),
    "too large": (llama(8192, 28672, 80), []),
    "too long": (SMALL, ["--gpu-memory-utilization=0.1"]),
    "no room to warm up": (DENSE, ["--gpu-memory-utilization=0.99", "--max-num-seqs=2048"]),
}
REFUSED = {
    "cannot model DeepEP": (
        MIXTURE,
        ["-dp=2", "--enable-expert-parallel", "--all2all-backend=deepep_high_throughput"],
    ),
    "needs FlashInfer": (DENSE, ["--attention-backend=FLASHINFER"]),
    "unrecognized arguments: --max-len=1": (DENSE, ["--max-len=1"]),
    "gpu_memory_utilization": (DENSE, ["--gpu-memory-utilization=40"]),
    "names remote code": ({"model_type": "novel", "auto_map": {"AutoConfig": "a.B"}}, []),
}


def folder_with(parent, config):
    parent.mkdir(exist_ok=True)
    (parent / "config.json").write_text(json.dumps(config))
    return parent


def estimate(*arguments):
    command = [sys.executable, "-m", "pytest_memprofile._cli", "estimate", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    cases = {**WEIGHTS, **REFUSED, **OTHERS}
    device = parse_device("virtual:h100", dry_run=True)
    questions = [
        Question(
            (str(folder_with(tmp_path_factory.mktemp("model"), config)), "--enforce-eager", *flags),
            device,
        )
        for config, flags, *_ in cases.values()
    ]
    return dict(zip(cases, ask(questions), strict=True))


@pytest.mark.vllm
def test_json_alone_is_printed_from_a_config_alone(tmp_path):
    folder = folder_with(tmp_path / "a model", DENSE)
    flags = ("--device=64GiB", "--device-memory=40GiB", "--gpu-memory-utilization=0.5", "--json")
    done = estimate(folder, *flags, "--max-model-len=8K", "--enforce-eager")
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["fits"], answer["budget_bytes"]) == (0, True, 20 * GiB)
    assert answer["weights_bytes"] == pytest.approx(2 * (EMBEDDINGS + ATTENTION + MLP), rel=0.01)
    parts = ("weights", "activation", "outside_torch", "kv_cache")
    assert sum(answer[f"{part}_bytes"] for part in parts) == pytest.approx(20 * GiB, rel=0.005)
    per_token = 2 * 2 * KV_WIDTH * LAYERS
    assert answer["kv_cache_tokens"] == answer["kv_cache_bytes"] // per_token // 16 * 16
    assert "GPU worker" in answer["worker"]
    assert answer["requests_at_once"] == {
        str(length): (answer["kv_cache_tokens"] - 16) // length for length in (1024, 4096)
    }
    worst = answer["worst_request"]
    assert (worst["survives"], answer["not_exercised"]) == (True, {})
    assert worst["spare_bytes"] + worst["over_budget_bytes"] == pytest.approx(20 * GiB, rel=0.02)
    assert "llm.generate(" in worst["code"]
    assert [entry.name for entry in folder.iterdir()] == ["config.json"]


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize("name", WEIGHTS)
def test_weights(outcomes, name):
    assert outcomes[name].error is None
    ranks = outcomes[name].estimate.ranks
    assert len(ranks) == (2 if "-tp=2" in WEIGHTS[name][1] else 1)
    rounding = 64 * MiB  # the allocator's, and the rotary table
    assert 0 <= ranks[0].weights_bytes - WEIGHTS[name][2] < rounding


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_what_it_cannot_model_is_refused_by_name(outcomes, name):
    assert name in outcomes[name].error


@pytest.mark.vllm
@pytest.mark.slow
def test_a_model_that_does_not_fit_is_still_measured(outcomes):
    answer = outcomes["too large"].estimate
    assert not answer.fits
    assert "more than its budget" in answer.reason
    assert answer.ranks[0].weights_bytes > 130 * GiB
    assert [s.flags for s in answer.suggestions] == [["--tensor-parallel-size", "4"]]


@pytest.mark.vllm
@pytest.mark.slow
def test_the_longest_context_is_the_one_that_fills_the_cache(outcomes):
    answer = outcomes["too long"].estimate
    longest = answer.suggestions[0]
    per_token = 2 * 2 * KV_WIDTH * 2
    assert (answer.fits, longest.flags[0]) == (False, "--max-model-len")
    assert int(longest.flags[1]) == pytest.approx(answer.ranks[0].kv_cache_bytes / per_token, 0.01)
    assert longest.full_length_requests >= 1


@pytest.mark.vllm
@pytest.mark.slow
def test_running_out_after_the_cache_is_sized_is_no_fit(outcomes):
    answer = outcomes["no room to warm up"].estimate
    assert answer.ranks[0].kv_cache_bytes > 0
    assert (answer.fits, answer.reason) == (False, "it runs out of memory while warming up")
    assert answer.suggestions[0].flags[0] == "--gpu-memory-utilization"


@pytest.mark.vllm
@pytest.mark.slow
def test_stages_are_shown_apart(outcomes):
    first, also_first, last, _ = outcomes["pipeline"].estimate.ranks
    assert first.weights_bytes == pytest.approx((EMBEDDINGS + ATTENTION + MLP) / 2, rel=0.01)
    assert first.activation_bytes == also_first.activation_bytes != last.activation_bytes


@pytest.mark.vllm
@pytest.mark.slow
def test_replicas_share_the_experts_alone(outcomes):
    expected = 2 * (EMBEDDINGS + ATTENTION) + EXPERTS * MLP
    weights = [rank.weights_bytes for rank in outcomes["replicas"].estimate.ranks]
    assert weights == pytest.approx([expected] * 2, rel=0.005)


@pytest.mark.vllm
@pytest.mark.slow
def test_each_adapter_has_its_slot(outcomes):
    layer = (3 * HIDDEN + HIDDEN + 2 * KV_WIDTH) + 2 * HIDDEN + 3 * (HIDDEN + INNER)
    widths = LAYERS * layer + 2 * (VOCABULARY + HIDDEN)  # in and out, of each adapted matrix
    weights = outcomes["adapters"].estimate.ranks[0].weights_bytes
    slots = weights - 2 * (EMBEDDINGS + ATTENTION + MLP)
    assert slots == pytest.approx(2 * 4 * 64 * widths, rel=0.1)


@pytest.mark.vllm
@pytest.mark.slow
def test_a_connector_is_stood_in_for_and_the_answer_says_so(outcomes):
    answer = outcomes["a KV connector"].estimate
    assert answer.worst_request.survives
    assert any("NixlConnector" in note for note in answer.notes)


@pytest.mark.vllm
@pytest.mark.slow
def test_linear_attention_needs_no_flashinfer(outcomes):
    assert outcomes["hybrid with a draft"].error is None
    assert outcomes["hybrid with a draft"].estimate.fits


@pytest.mark.vllm
@pytest.mark.slow
def test_a_model_without_a_kv_cache_fits_with_none(outcomes):
    answer = outcomes["encoder only"].estimate
    assert (answer.fits, answer.full_length_requests) == (True, None)
    assert (answer.ranks[0].kv_cache_bytes, answer.ranks[0].kv_cache_tokens) == (0, 0)
    assert answer.ranks[0].activation_bytes > 0


@pytest.mark.vllm
@pytest.mark.slow
def test_a_first_start_pays_for_a_copy_of_the_embeddings_and_a_later_one_does_not(tmp_path):
    batch = "--max-num-batched-tokens=512", "--max-num-seqs=8", "-cc.cudagraph_mode=NONE"
    command = str(folder_with(tmp_path, llama(HIDDEN, INNER, 2))), *batch
    device = parse_device("virtual:h100", dry_run=True)
    questions = [Question(command, device, warm_cache=warm) for warm in (False, True, False)]
    outcomes = ask(questions, VLLM_CACHE_ROOT=str(tmp_path / "cache"))
    cold, warm, cold_again = (outcome.estimate for outcome in outcomes)
    assert not list(tmp_path.glob("cache/torch_compile_cache"))
    table = 2 * VOCABULARY * HIDDEN
    assert cold.ranks[0].activation_bytes == pytest.approx(table, abs=32 * MiB)
    assert warm.ranks[0].activation_bytes < table / 8
    assert warm.ranks[0].kv_cache_bytes - cold.ranks[0].kv_cache_bytes > table * 7 / 8
    assert cold_again.ranks == cold.ranks
    assert any("--warm-cache" in note for note in cold.notes)


@pytest.mark.vllm
def test_a_pasted_command_runs_on_the_cuda_platform_to_its_end(tmp_path):
    folder = folder_with(tmp_path, llama(HIDDEN, INNER, 2))
    flags = "--port", 1, "--kv-cache-dtype", "fp8", "-cc.cudagraph_capture_sizes=[1,8]"
    done = estimate("--device=h100", "--json", "vllm", "serve", folder, *flags)
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["fits"]) == (0, True)
    assert answer["graph_bytes"] > 0
    assert answer["settings"]["kv_cache_dtype"] == "fp8"
    assert set(answer["stated"]) == {"outside_torch_bytes", "graph_bytes"}
    tokens = answer["kv_cache_bytes"] / (2 * KV_WIDTH * 2)
    assert answer["full_length_requests"] == pytest.approx(tokens / 32768, rel=0.001)
    assert "warming up" in done.stderr


@pytest.mark.parametrize(
    ("pasted", "variables", "command"),
    [
        ("m --a B=1", {}, "m --a B=1"),
        ("vllm serve m -tp 2", {}, "m -tp 2"),
        ("A=b=c D_1= vllm serve m", {"A": "b=c", "D_1": ""}, "m"),
        ("python3 -m vllm.entrypoints.openai.api_server --model m", {}, "--model m"),
        ("lr=0.1/model", {}, "lr=0.1/model"),
    ],
)
def test_a_pasted_command_line_is_split(pasted, variables, command):
    assert split_pasted(pasted.split()) == (variables, command.split())


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["./absent", "--device=h100"], "not a folder"),
        ([".", "--device=h100"], "config.json"),
        ([".", "--device=h9000"], "h100"),
        ([".", "--device=h100", "--device-memory=60G"], "GiB"),
        ([".", "--device=h100x8"], "--tensor-parallel-size 8"),
        ([".", "--device=3090"], "rtx4090"),
        (["--device=h100"], "name a model"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(tmp_path)
    done = estimate(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("layer", "scheme"),
    [
        ("model.layers.3.mlp.experts", "W4A8_DYNAMIC"),
        ("model.layers.3.mlp.shared_experts.gate_up_proj", "W8A8_DYNAMIC"),
        ("model.layers.3.self_attn.indexer.wq_b", "W8A8_DYNAMIC"),
        ("model.layers.3.mlp.gate", None),
        ("model.layers.3.self_attn.kv_b_proj", None),
        ("visual.blocks.0.attn.qkv", None),
        ("lm_head", None),
        ("", None),
    ],
)
def test_modelslims_usual_recipe(layer, scheme):
    assert scheme_of(layer, "W4A8", {}) == scheme


@pytest.mark.parametrize(("family", "scheme"), [("glm_moe_dsa", None), ("other", "W4A8_DYNAMIC")])
def test_some_recipes_leave_the_mtp_layer_out(family, scheme):
    model = {"model_type": family, "num_hidden_layers": 4}
    assert scheme_of("model.layers.4.mlp.experts", "W4A8", model) == scheme
    assert scheme_of("model.layers.3.mlp.experts", "W4A8", model) == "W4A8_DYNAMIC"
