"""`.serve` files: how they are read and collected, and one that is gated."""

import json
import os
import subprocess

import pytest

from benchmarks.dry_run_cost import llama
from pytest_memprofile._engines.vllm.command_lines import Deployment, read_deployments
from pytest_memprofile._errors import MemprofileError
from tests.devices.stand_in_drivers import install_program

SCRIPT = """\
#!/bin/bash
export HCCL_BUFFSIZE=1024 HCCL_IF_IP=$(hostname -I | cut -f1)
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


AS_BASH_DOES = [
    "vllm serve a > a.log 2>&1 & vllm serve b -tp 8 &>b.log &",
    "vllm serve a --api-key ab#cd -tp 2 > log --seed 9 2>&1 | cat",
    "export A=0; env B=1 vllm serve a && nohup env B=$A vllm serve b",
    'export A="-x 1  -y"\nvllm serve a $A "$A" \'$A\' \\$A ${B:-2} "" --k=${A}z',
    """vllm serve a '{"a": "\\\\"}' "{\\"a\\": \\"it's \\n\\"}" a\\ b '\\'""",
    "export A=1\nA=2 vllm serve a $A\nvllm serve b --max-\\\nlen",
]


@pytest.mark.parametrize("script", AS_BASH_DOES)
def test_bash_reads_it_the_same(script, tmp_path):
    record = 'printf "%s\\0" "$A" "$B" "${@:2}" > "$2.words"'
    install_program(tmp_path, "vllm", "").write_text(f"#!/bin/bash\n{record}\n")
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    subprocess.run(["bash", "-c", f"{script}\nwait"], cwd=tmp_path, env=env, check=True)
    ran = {file.stem: file.read_text().split("\0")[:-1] for file in tmp_path.glob("*.words")}
    assert ran == {
        each.name: [each.variables.get("A", ""), each.variables.get("B", ""), *each.command]
        for each in read_deployments(script)
    }


def test_a_name_is_only_for_the_command_under_it():
    text = "# name: old\n# vllm serve old\nvllm serve a\n# name: far\n\n/opt/bin/vllm serve b"
    assert [each.name for each in read_deployments(text)] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("vllm serve a\n  --max-model-len 8", "line 2: --max-model-len is neither"),
        ("echo vllm serve a", "echo is neither"),
        ("vllm serve a\nvllm serve a -tp 2", "line 2: the command on line 1 is called a too"),
        ("\nvllm serve a --x '{\n", "line 2 has a ' that"),
        ("vllm serve --config a.yaml", "put that first"),
        ("vllm serve a -tp $NOT_SET_ANYWHERE", "NOT_SET_ANYWHERE is not set"),
        ("vllm serve a -tp $(nproc)", "only a shell can"),
        ("# name: a::b\nvllm serve a", "could not select"),
        ("# vllm serve a\n", "has no `vllm serve` command"),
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
