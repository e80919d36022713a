"""`memprofile estimate`, against sizes worked out by hand from the configs."""

import json
import subprocess
import sys

import pytest

from benchmarks.dry_run_cost import llama
from benchmarks.forked import ask
from pytest_memprofile._data.sizes import GiB
from pytest_memprofile._devices.spec import parse_device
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


FOUR_BITS = {"bits": 4, "group_size": 128}
WEIGHTS = {  # the config, vLLM's arguments, and the bytes on a rank
    "two ranks": (DENSE, {"tensor_parallel_size": 2}, EMBEDDINGS + ATTENTION + MLP),
    "experts": (MIXTURE, {}, 2 * (EMBEDDINGS + ATTENTION + EXPERTS * MLP)),
    "expert parallel": (
        MIXTURE,
        {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        EMBEDDINGS + ATTENTION + EXPERTS * MLP,
    ),
    "fp8": (
        quantised(quant_method="fp8", activation_scheme="dynamic"),
        {},
        2 * EMBEDDINGS + ATTENTION + MLP,
    ),
    "fp8 while loading": (DENSE, {"quantization": "fp8"}, 2 * EMBEDDINGS + ATTENTION + MLP),
    "awq": (
        quantised(quant_method="awq", zero_point=True, version="gemm", **FOUR_BITS),
        {},
        2 * EMBEDDINGS + (ATTENTION + MLP) * (0.5 + 2.5 / 128),
    ),
    "gptq": (
        quantised(quant_method="gptq", sym=True, desc_act=False, **FOUR_BITS),
        {},
        2 * EMBEDDINGS + (ATTENTION + MLP) * (0.5 + 2 / 128),
    ),
}
REFUSED = {
    "pipeline parallel": (DENSE, {"pipeline_parallel_size": 2}),
    "bitsandbytes": (DENSE, {"quantization": "bitsandbytes"}),
    "spread unevenly": (
        {**MIXTURE, "num_local_experts": 3},
        {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    ),
}
TOO_LARGE = {"too large": (llama(8192, 28672, 80), {})}


def folder_with(parent, config):
    parent.mkdir(exist_ok=True)
    (parent / "config.json").write_text(json.dumps(config))
    return parent


def estimate(*arguments):
    command = [sys.executable, "-m", "pytest_memprofile._cli", "estimate", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    cases = {**WEIGHTS, **REFUSED, **TOO_LARGE}
    device = parse_device("virtual:h100x2", dry_run=True)
    questions = [
        Question(str(folder_with(tmp_path_factory.mktemp("model"), config)), device, arguments)
        for config, arguments, *_ in cases.values()
    ]
    return dict(zip(cases, ask(questions), strict=True))


@pytest.mark.vllm
def test_json_alone_is_printed_from_a_config_alone(tmp_path):
    folder = folder_with(tmp_path / "a model", DENSE)
    flags = ("--device=910b3", "--device-memory=40GiB", "--gpu-memory-utilization=0.5", "--json")
    done = estimate(folder, *flags, "--max-model-len=8K", "--enforce-eager")
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["fits"], answer["budget_bytes"]) == (0, True, 20 * GiB)
    assert answer["weights_bytes"] == pytest.approx(2 * (EMBEDDINGS + ATTENTION + MLP), rel=0.01)
    parts = ("weights", "activation", "outside_torch", "kv_cache")
    assert sum(answer[f"{part}_bytes"] for part in parts) == pytest.approx(20 * GiB, rel=0.005)
    per_token = 2 * 2 * KV_WIDTH * LAYERS
    assert answer["kv_cache_tokens"] == answer["kv_cache_bytes"] // per_token // 128 * 128
    assert "GPU worker" in answer["worker"]
    assert [entry.name for entry in folder.iterdir()] == ["config.json"]


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize("name", WEIGHTS)
def test_weights(outcomes, name):
    assert outcomes[name].error is None
    ranks = outcomes[name].estimate.ranks
    assert len(ranks) == WEIGHTS[name][1].get("tensor_parallel_size", 1)
    assert ranks[0].weights_bytes == pytest.approx(WEIGHTS[name][2], rel=0.005)


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_what_it_cannot_model_is_refused_by_name(outcomes, name):
    assert "a dry run cannot model" in outcomes[name].error
    assert name in outcomes[name].error


@pytest.mark.vllm
@pytest.mark.slow
def test_a_model_that_does_not_fit_is_still_measured(outcomes):
    answer = outcomes["too large"].estimate
    assert not answer.fits
    assert "more than its budget" in answer.reason
    assert answer.ranks[0].weights_bytes > 130 * GiB


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["./absent", "--device=h100"], "not a folder"),
        ([".", "--device=h100"], "config.json"),
        ([".", "--device=h9000"], "h100"),
        ([".", "--device=h100", "--device-memory=60G"], "GiB"),
        ([".", "--device=h100", "--gpu-memory-utilization=40"], "at most 1"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(tmp_path)
    done = estimate(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr
    assert "Traceback" not in done.stderr
