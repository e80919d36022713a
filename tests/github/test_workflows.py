import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_memprofile._reports import write_report
from tests.github.runner import ACTION, COMMENT, GITHUB, Job, evaluate, expand, git, load
from tests.reports.samples import record, report

WORKFLOWS = sorted([*GITHUB.glob("workflows/*.yml"), *GITHUB.glob("examples/*.yml")])
PATH = os.pathsep.join([os.environ["PATH"], str(GITHUB.parent / ".tools/actionlint/bin")])


def tool(name):
    return shutil.which(name, path=PATH) or pytest.skip(f"needs {name} on PATH")


def action_of(step):
    """The folder of the action of ours that an example's step uses."""
    ours = re.fullmatch(r"OWNER/pytest-memprofile/\.github/(.*)@COMMIT", step.get("uses", ""))
    return ours and GITHUB / ours[1]


def test_clean_under_actionlint():
    command = [tool("actionlint"), "-config-file", GITHUB / "actionlint.yaml", *WORKFLOWS]
    env = os.environ | {"PATH": PATH}  # where it finds shellcheck
    result = subprocess.run(command, cwd=GITHUB.parent, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("action", [ACTION, COMMENT], ids=lambda path: path.name)
def test_the_actions_scripts_are_clean_under_shellcheck(action):
    """actionlint does not look inside a composite action."""
    command = [tool("shellcheck"), "--shell=bash", "-"]
    for step in load(action / "action.yml")["runs"]["steps"]:
        script = step.get("run", "")
        result = subprocess.run(command, input=script, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stdout
        assert "${{" not in script


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
def test_least_privilege_and_safe_for_forks(path):
    workflow = load(path)
    triggers = workflow[True].keys()  # YAML reads the key `on` as true
    assert triggers <= {"push", "pull_request", "schedule", "workflow_dispatch", "workflow_run"}
    assert workflow["permissions"] == {"contents": "read"}
    assert "secrets." not in path.read_text(encoding="utf-8")
    for job in workflow["jobs"].values():
        if "workflow_run" in triggers:
            assert [action_of(step) for step in job["steps"]] == [COMMENT]
        elif "permissions" in job:
            assert triggers == {"workflow_dispatch"}
        for step in job["steps"]:
            assert "${{" not in step.get("run", "")
            if step.get("uses", "").startswith("actions/checkout"):
                assert step["with"]["persist-credentials"] is False
            if action_of(step) == ACTION:
                assert "permissions" not in job
                assert step["with"]["device"] != "auto"
                assert step["with"].keys() <= load(ACTION / "action.yml")["inputs"].keys()


@pytest.mark.parametrize("path", sorted(GITHUB.glob("examples/*.yml")), ids=lambda path: path.name)
def test_an_example_needs_no_file_of_this_repository(path):
    for job in load(path)["jobs"].values():
        assert any(map(action_of, job["steps"])) or "needs" in job
        for step in job["steps"]:
            assert not step.get("uses", "").startswith("./")
            assert not step.get("run", "").startswith("make ")


def pull_request(label="", labels=(), run=1):
    """The context of a run. `label` is the one that has just been added or removed."""
    return {
        "github.event_name": "pull_request",
        "github.event.label": label,
        "github.event.label.name": label,
        "github.event.pull_request.labels.*.name": labels,
        "github.event.pull_request.number": 5000,
        "github.run_id": run,
    }


@pytest.mark.parametrize(
    ("example", "label", "labels", "runs"),
    [
        ("vllm-ascend", "", [], True),
        ("vllm-ascend", "memory-accepted", ["memory-accepted"], True),
        ("vllm-ascend", "memory-accepted", [], True),
        ("vllm-ascend", "documentation", ["documentation", "memory-accepted"], False),
        ("vllm-ascend-npu", "ready-precise", ["ready-precise"], True),
        ("vllm-ascend-npu", "ci-run", ["ci-run", "ready-precise"], True),
        ("vllm-ascend-npu", "ci-run", ["ci-run"], False),
        ("vllm-ascend-npu", "documentation", ["documentation", "ready-precise"], False),
    ],
)
def test_only_a_job_that_runs_cancels_another_or_takes_the_checks_name(
    example, label, labels, runs
):
    workflow = load(GITHUB / f"examples/{example}.yml")
    [job] = workflow["jobs"].values()
    first, second = (pull_request(label, labels, run) for run in (1, 2))
    group = workflow["concurrency"]["group"]
    assert bool(evaluate(job["if"], first)) == runs
    assert (expand(group, first) == expand(group, second)) == runs
    assert (expand(job["name"], first) in ("memory", "memory-npu")) == runs


@pytest.mark.parametrize(
    ("context", "report_only"),
    [
        (pull_request(labels=["ready-precise"]), "false"),
        (pull_request(labels=["memory-accepted"]), "true"),
        (pull_request("memory-accepted", labels=[]), "false"),
        ({"github.event_name": "push"}, "true"),
    ],
)
def test_the_label_accepts_a_change(context, report_only):
    gate = load(GITHUB / "examples/vllm-ascend.yml")["jobs"]["virtual-npu"]["steps"][-1]
    assert expand(gate["with"]["report-only"], context) == report_only


@pytest.mark.parametrize(("conclusion", "waits"), [("failure", True), ("skipped", False)])
def test_only_a_verdict_waits_in_the_comments_queue(conclusion, waits):
    workflow = load(GITHUB / "examples/comment.yml")
    gate = load(GITHUB / "examples/vllm-ascend.yml")
    assert workflow[True]["workflow_run"]["workflows"] == [gate["name"]]
    context = {
        "github.event.workflow_run.conclusion": conclusion,
        "github.event.workflow_run.head_branch": "feature",
    }
    groups = {
        expand(workflow["concurrency"]["group"], context | {"github.run_id": n}) for n in "12"
    }
    assert (len(groups) == 1) == waits


def test_proposing_baselines_pushes_a_branch_only_when_figures_changed(tmp_path):
    git(tmp_path, "init", "--quiet", "--bare", "origin")
    git(tmp_path, "clone", "--quiet", "origin", "clone")
    gh = tmp_path / "bin/gh"  # a stand-in that prints its arguments
    gh.parent.mkdir()
    gh.write_text('#!/bin/sh\necho "gh $*"\n')
    gh.chmod(0o755)
    write_report(report(record(against=[], outcome="passed")), "json", f"{tmp_path}/temp/reports/")
    steps = load(GITHUB / "examples/propose-baselines.yml")["jobs"]["propose"]["steps"][-2:]
    env = {
        "PATH": os.pathsep.join([str(gh.parent), str(Path(sys.executable).parent), PATH]),
        "GITHUB_RUN_ID": "7",
        "GITHUB_RUN_ATTEMPT": "1",
        "GITHUB_REF_NAME": "feature",
    }

    first, second = (Job(tmp_path / "clone", tmp_path / "temp", env) for _ in range(2))
    assert first.run_steps(steps).status == 0, first.log
    assert "gh pr create --base feature --head baselines/7-1" in first.log
    assert (tmp_path / "temp/body").read_text().startswith("    added tests/test_x.py::test_a")
    pushed = git(tmp_path / "origin", "ls-tree", "-r", "--name-only", "baselines/7-1")
    assert pushed == "baselines/tests/test_x.json"

    assert second.run_steps(steps).status == 0, second.log
    assert "up to date" in second.summary
    assert "gh " not in second.log
