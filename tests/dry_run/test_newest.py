"""The newest vLLM release, which has only the V2 model runner."""

import pytest

from benchmarks.dry_run_cost import DEEPSEEK_R1, llama
from benchmarks.forked import ask
from pytest_memprofile._devices.spec import parse_device
from pytest_memprofile._engines.vllm.estimate.answer import Question
from tests.dry_run.test_estimate import ENCODER, folder_with
from tests.engines.suites import write_suite

pytestmark = pytest.mark.newest

SUITE = """
def test_text(memprofile):
    llm = memprofile.vllm(SMOLLM, **{**SMALL, "load_format": "auto"})
    assert "Paris" in ask(llm, ASKS_FOR_PARIS)

def test_compiled(memprofile):
    compiled = {"compilation_config": {"mode": 3}, "load_format": "auto"}
    llm = memprofile.vllm(SMOLLM, **SMALL | compiled)
    assert "Paris" in ask(llm, ASKS_FOR_PARIS)

def test_two(memprofile, qwen3):
    first, second = (memprofile.vllm(qwen3, process="separate", **SMALL) for _ in range(2))
    assert first.profile.kv_cache_bytes == second.profile.kv_cache_bytes

def test_retention(memprofile, qwen3):
    memprofile.vllm(qwen3, name="llm", worker_cls="keeping.Worker", **SMALL)
"""
WORKER = """
from pytest_memprofile._engines.vllm.generic.worker import VirtualWorker
from tests.gallery import toys

class Worker(VirtualWorker):
    def load_model(self, **options):
        super().load_model(**options)
        toys.after_each(self.get_model().model.layers, toys.keep_on_module)
"""


def test_the_gate(project):
    write_suite(project, SUITE)
    project.write("keeping.py", WORKER)
    run = project.check("-o", "memprofile_max_layer_growth=16 KiB", device="virtual:4GiB")
    assert run.outcomes() == {
        "test_text": "passed",
        "test_compiled": "passed",
        "test_two": "passed",
        "test_retention": "failed",
    }
    assert run.failures("test_retention") == {("layer_growth", "llm")}
    for check in ("fraction", "neighbour", "layer_growth", "teardown"):
        assert run.verdict("test_text", check)["status"] == "pass"
    instance = run.instance("test_text")
    assert instance["peak_bytes"] == pytest.approx(instance["budget_bytes"], rel=0.01)


def test_a_dry_run(project):
    write_suite(project, "def test_it(memprofile, qwen3): memprofile.vllm(qwen3, **SMALL)")
    run = project.check("--memprofile-dry-run", "--memprofile-no-limits", device="virtual:h100")
    assert run.status == 0
    assert run.instance("test_it")["kv_cache_bytes"] > 30 * 2**30


# vLLM's RMSNorm detaches its weight, so autograd needs an encoder with torch's LayerNorm.
ORIGINAL_BUGS = """
import pytest
from tests import full_size

def worker(name, is_faulty):
    return {"worker_cls": f"tests.dry_run.bugs_on_cuda.{name}"} if is_faulty else {}

EAGER = {"process": "separate", "enforce_eager": True}

@pytest.mark.parametrize("is_faulty", [False, True])
def test_vision(memprofile, is_faulty):
    memprofile.vllm(
        full_size.folder_of("Qwen/Qwen2-VL-7B-Instruct"), name="vision", max_model_len=16384,
        limit_mm_per_prompt={"image": 1, "video": 0}, **EAGER,
        **worker("ProfilesWithAutograd", is_faulty),
    )

@pytest.mark.parametrize("is_faulty", [False, True])
def test_two(memprofile, is_faulty):
    model, short = full_size.folder_of("Qwen/Qwen3-0.6B"), EAGER | {"max_model_len": 512}
    memprofile.vllm(model, name="first", gpu_memory_utilization=0.3, **short)
    memprofile.vllm(
        model, name="second", gpu_memory_utilization=0.6, **short,
        **worker("SizesFromWholeDevice", is_faulty),
    )
"""


def test_both_original_bugs_are_caught_on_the_cuda_driver(project):
    project.write("test_bugs.py", ORIGINAL_BUGS)
    run = project.check("--memprofile-dry-run", "--memprofile-no-limits", device="virtual:h100")
    assert run.failures("test_vision[False]") == run.failures("test_two[False]") == set()
    assert ("layer_growth", "vision") in run.failures("test_vision[True]")
    assert "visual.blocks keeps" in run.verdict("test_vision[True]", "layer_growth")["message"]
    assert ("neighbour", "second") in run.failures("test_two[True]")


@pytest.fixture(scope="module")
def estimates(tmp_path_factory):
    """With that release's default: an extensible KV cache, and the whole device as its budget."""
    folder = str(folder_with(tmp_path_factory.mktemp("model"), llama(4096, 14336, 32)))
    cases = {
        "plain": ["--max-model-len=4096"],
        "too long": ["--max-num-seqs=512", '--hf-overrides={"max_position_embeddings": 131072}'],
        "pipeline": ["-pp=2"],
        "given": ["--kv-cache-memory-bytes=7G", "--max-model-len=4096"],
    }
    device = parse_device("virtual:l4", dry_run=True)
    questions = [Question((folder, "--enforce-eager", *flags), device) for flags in cases.values()]
    outcomes = dict(zip(cases, ask(questions), strict=True))
    assert {name: outcome.error for name, outcome in outcomes.items() if outcome.error} == {}
    return {name: outcome.estimate for name, outcome in outcomes.items()}


SPARSE_ATTENTION = DEEPSEEK_R1 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "num_hidden_layers": 4,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 2048,
}
GLM_FLASH = {
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "model_type": "glm4_moe_lite",
    "dtype": "bfloat16",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
}
DEEPSEEK_V4 = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "dtype": "bfloat16",
    "num_hidden_layers": 4,
    "topk_method": "noaux_tc",
    "compress_ratios": [0, 0, 4, 128],
    "quantization_config": DEEPSEEK_R1["quantization_config"] | {"scale_fmt": "ue8m0"},
}
MAMBA2 = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "dtype": "bfloat16",
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "M*-",
}
NVFP4 = llama(1024, 4096, 2) | {
    "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
}
ON_HOPPER = {
    "a kernel whose tuned config is read": (MAMBA2, []),
    "large scales that loading checks": (NVFP4, []),
    "an encoder, whose cache cannot be extensible": (ENCODER, []),
    "queries sharded by an all-to-all": (SPARSE_ATTENTION, ["-tp=8", "--kv-cache-dtype=fp8"]),
    "a router in CuTe DSL": (GLM_FLASH, []),
    "hyper-connections in TileLang": (DEEPSEEK_V4, ["--kv-cache-dtype=fp8"]),
}


def test_newer_architectures_fit(tmp_path):
    device = parse_device("virtual:h200", dry_run=True)
    questions = [
        Question((str(folder_with(tmp_path / str(n), config)), "--enforce-eager", *flags), device)
        for n, (config, flags) in enumerate(ON_HOPPER.values())
    ]
    answers = [outcome.error or outcome.estimate.fits for outcome in ask(questions)]
    assert dict(zip(ON_HOPPER, answers, strict=True)) == dict.fromkeys(ON_HOPPER, True)


def test_the_default_budget_fits(estimates):
    assert estimates["plain"].fits
    assert estimates["plain"].budget_bytes < estimates["plain"].device_bytes


def test_the_longest_context_allows_for_warm_up(estimates):
    assert not estimates["too long"].fits
    assert estimates["too long"].suggestions[0].flags[0] == "--max-model-len"


def test_a_pipeline_is_estimated(estimates):
    assert (estimates["pipeline"].fits, len(estimates["pipeline"].ranks)) == (True, 2)


def test_a_cache_given_too_large_is_made_smaller(estimates):
    given = estimates["given"]
    assert (given.fits, given.suggestions[0].flags[0]) == (False, "--kv-cache-memory-bytes")
    assert given.ranks[0].weights_bytes == estimates["plain"].ranks[0].weights_bytes
