"""What a model's own weight loader takes, and what an engine's code leaves on the host."""

import pytest

from tests.ascend.checkout import Edit, check_out
from tests.ascend.test_named_lines import FLAGS, project_for

pytestmark = pytest.mark.ascend

SMALL = {"enforce_eager": True, "hf_overrides": {"num_hidden_layers": 3}}
MODEL, ANCHOR = "model_executor/models/qwen3.py", "loader = AutoWeightsLoader("
CAST = "weights = ((name, tensor.to('npu', torch.float32)) for name, tensor in weights)\n{}"
TABLE = "{}\n_TABLE = __import__('torch').ones(2**22, device='cpu')"


def gate(project):
    return project.gate(*FLAGS, device="virtual:910b3")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    project = project_for(tmp_path_factory.mktemp("pr"), "Qwen/Qwen3-0.6B", SMALL)
    run = project.update(*FLAGS, device="virtual:910b3")
    assert (run.status, run.verdict("test_it", "load_peak")["status"]) == (0, "pass")
    assert "the checkpoint's shapes" in run.output.partition("note: patches that can change")[2]
    return project


def test_a_cast_in_the_loader_and_a_table_made_on_import_fail_at_their_lines(recorded):
    written = check_out(
        recorded.path,
        Edit(MODEL, ANCHOR, CAST, "def load_weights", package="vllm"),
        Edit("utils.py", "import functools", TABLE),
    )
    run = gate(recorded)
    lines = (run.verdict("test_it", check)["changes"][0]["line"] for check in ("load_peak", "host"))
    assert {f"{line['path']}:{line['number']}" for line in lines} == written


def test_without_the_checkpoints_shapes_the_loader_is_not_measured(tmp_path):
    arguments = {**SMALL, "quantization": "ascend"}
    project = project_for(tmp_path, "vllm-ascend/Qwen3-0.6B-W8A8", arguments)
    verdict = project.update(*FLAGS, device="virtual:910b3").verdict("test_it", "load_peak")
    assert verdict["status"] == "not_measured"
    assert "a quantised checkpoint's shapes" in verdict["message"]
