"""`.serve` files: how they are read and collected, and one that is gated."""

import json

import pytest

from benchmarks.dry_run_cost import llama
from pytest_memprofile._engines.vllm.command_lines import Deployment, read_deployments
from pytest_memprofile._errors import MemprofileError

SCRIPT = """\
#!/bin/bash
export HCCL_BUFFSIZE=1024 ASCEND_RT_VISIBLE_DEVICES=4,5
TP=2

# name: it's the big one
A=b nohup vllm serve org/big -tp $TP \\  
    --additional-config '{"a": 1,
      "b": "#"}' > server.log 2>&1 &

python3 -m vllm.entrypoints.openai.api_server --model=org/small  # the other
"""  # noqa: W291  as editors leave it


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_script_reads_as_a_shell_would_read_it(newline):
    exported = {"HCCL_BUFFSIZE": "1024", "TP": "2"}
    flags = "org/big", "-tp", "2", "--additional-config", '{"a": 1,\n      "b": "#"}'
    assert read_deployments(SCRIPT.replace("\n", newline)) == [
        Deployment("it's the big one", 6, exported | {"A": "b"}, flags),
        Deployment("small", 10, exported, ("--model=org/small",)),
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("vllm serve a\n  --max-model-len 8", "line 2 is neither"),
        ("vllm serve a\nvllm serve a -tp 2", "lines 1 and 2 are both called a"),
        ("\nvllm serve a --x '{\n", "line 2 has a quote"),
        ("vllm serve --config a.yaml", "line 1 names no model"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, said):
    with pytest.raises(MemprofileError, match=said):
        read_deployments(text)


def test_they_are_skipped_without_the_gate_and_refused_outside_a_dry_run(project):
    project.write("prod.serve", "\ufeffvllm serve org/model")
    assert "1 skipped" in project.pytest().output
    run = project.gate()
    assert (run.status, "add --memprofile-dry-run" in run.output) == (1, True)


@pytest.mark.vllm
@pytest.mark.slow
def test_one_card_gates_a_pipeline_of_eight_and_fails_a_larger_batch(project):
    project.write("model/config.json", json.dumps(llama(1024, 4096, 4)))
    command = "vllm serve ./model -tp 4 -pp 2 --enforce-eager --max-num-seqs 8"
    flags = {"device": "virtual:h100"}
    project.write("prod.serve", f"{command} --max-num-batched-tokens 1024")
    assert project.update("--memprofile-dry-run", **flags).status == 0
    assert project.gate("--memprofile-dry-run", **flags).status == 0
    project.write("prod.serve", f"{command} --max-num-batched-tokens 8192")
    run = project.gate("--memprofile-dry-run", **flags)
    assert {("peak", "engine"), ("peak", "stage 2")} <= run.failures("model")
