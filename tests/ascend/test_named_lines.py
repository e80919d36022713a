"""A pull request's change to vllm-ascend fails, and its own line is named first."""

import pytest

from tests import full_size
from tests.ascend.checkout import Edit, check_out
from tests.ascend.test_gate import release
from tests.project import Project

pytestmark = pytest.mark.ascend

TEST = """
def test_it(memprofile):
    from vllm import SamplingParams

    llm = memprofile.vllm({model!r}, name="engine", **{arguments!r})
    llm.generate("Hello", SamplingParams(max_tokens=2, ignore_eos=True))
"""
ENGINES = {
    # Compiled, as by default. Capturing at every size would add only time.
    "Qwen/Qwen3-8B": {"compilation_config": {"cudagraph_capture_sizes": [1]}},
    "Qwen/Qwen3-30B-A3B": {
        "enforce_eager": True,
        "gpu_memory_utilization": 0.99,
        "max_model_len": 8192,
    },
}
FLAGS = ("test_engine.py", "--memprofile-dry-run", "--memprofile-no-limits")
RUNNER, ROPE = "worker/v2/model_runner.py", "ops/rotary_embedding.py"
BUFFER = "self.scratch = torch.empty(2048, 2048, dtype=torch.float32, device=self.device)"
CLONE = "query = query.clone(memory_format=torch.contiguous_format)"
# The edits, and how the line changed, where an edit leaves its name as it was.
CHANGES = {
    "buffer in a constructor": (
        [Edit(RUNNER, "super().__init__(vllm_config, device)", f"{{}}\n{BUFFER}")],
        "new",
    ),
    "float32 copy in an activation": (
        [
            Edit(
                "ops/activation.py",
                "torch_npu.npu_swiglu(x)",
                "torch_npu.npu_swiglu(x.float()).to(x.dtype)",
            ),
            Edit(
                "ops/fused_moe/moe_mlp.py",
                "torch_npu.npu_swiglu(hidden_states)",
                "torch_npu.npu_swiglu(hidden_states.float()).to(hidden_states.dtype)",
            ),
        ],
        None,
    ),
    "wider dtype": (
        [Edit("attention/attention_mask.py", "to(torch.int8)", "to(torch.int32)")],
        "grown",
    ),
    "buffer made by a request": (
        [
            Edit(
                RUNNER,
                'if isinstance(mirror := getattr(self, "kv_connector", None)',
                "if any(r.req_id[0] != '_' for r in scheduler_output.scheduled_new_reqs):\n"
                f"    {BUFFER}\n{{}}",
                "def execute_model",
            )
        ],
        "new",
    ),
    "temporary that lives longer": (
        [
            Edit(
                ROPE, "import torch\n", "{}from vllm.forward_context import get_forward_context\n"
            ),
            Edit(ROPE, CLONE, "get_forward_context().query = {}"),
        ],
        None,
    ),
}


def project_for(folder, model, arguments):
    if release() == "0.23.0":
        pytest.skip("the edits are made to the newest release")
    project = Project(folder)
    source = TEST.format(model=full_size.folder_of(model), arguments=arguments)
    project.write("test_engine.py", source)
    return project


@pytest.fixture(scope="module", params=ENGINES)
def recorded(request, tmp_path_factory):
    project = project_for(tmp_path_factory.mktemp("pr"), request.param, ENGINES[request.param])
    assert project.update(*FLAGS, device="virtual:910b3").status == 0
    return project


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_has_its_own_line_named_first(recorded, change):
    edits, kind = CHANGES[change]
    written = check_out(recorded.path, *edits)
    run = recorded.gate(*FLAGS, device="virtual:910b3")
    assert (run.status, run.test("test_it")["body_passed"]) == (1, True)
    verdicts = run.test("test_it")["verdicts"]
    first = next(v for v in verdicts if v["status"] == "fail" and not v["caused_by"])["changes"][0]
    assert f"{first['line']['path']}:{first['line']['number']}" in written
    assert kind in (None, first["kind"])


def test_an_observed_engines_only_prefill_is_measured(tmp_path):
    project = project_for(tmp_path, "Qwen/Qwen3-0.6B", ENGINES["Qwen/Qwen3-8B"])
    source = (tmp_path / "test_engine.py").read_text().replace(', name="engine"', "")
    project.write("test_engine.py", source.replace("memprofile.vllm", "__import__('vllm').LLM"))
    run = project.check(*FLAGS, device="virtual:910b3")
    growth = {s["phase"]: s["growth_bytes_per_layer"] for s in run.instance("test_it")["stacks"]}
    assert (run.status, growth) == (0, {"profile_run": 0, "warm_up": 0, "requests": 0})


def test_a_tensor_kept_by_each_layer_of_a_compiled_decoder_fails(tmp_path):
    project = project_for(tmp_path, "Qwen/Qwen3-0.6B", {})
    call = "x, _, residual = torch.ops._C_ascend.npu_add_rms_norm_bias("
    (line,) = check_out(tmp_path, Edit("ops/layernorm.py", call, "self.wide = x.float()\n{}"))
    run = project.check(*FLAGS, "-o", "memprofile_missing_baseline=fail", device="virtual:910b3")
    growth = run.verdict("test_it", "layer_growth")
    assert (growth["status"], growth["measured_bytes"]) == ("fail", 2 * 8192 * 1024 * 4)
    assert line in growth["message"]
    assert all(stack["compiled"] for stack in run.instance("test_it")["stacks"])
