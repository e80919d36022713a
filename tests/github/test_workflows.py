import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_memprofile._reports import write_report
from tests.github.runner import ACTION, GITHUB, Job, load
from tests.reports.samples import record, report

WORKFLOWS = sorted([*GITHUB.glob("workflows/*.yml"), *GITHUB.glob("examples/*.yml")])
PATH = os.pathsep.join([os.environ["PATH"], str(GITHUB.parent / ".tools/actionlint/bin")])


def tool(name):
    return shutil.which(name, path=PATH) or pytest.skip(f"needs {name} on PATH")


def test_clean_under_actionlint():
    command = [tool("actionlint"), "-config-file", GITHUB / "actionlint.yaml", *WORKFLOWS]
    env = os.environ | {"PATH": PATH}  # where it finds shellcheck
    result = subprocess.run(command, cwd=GITHUB.parent, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_actions_scripts_are_clean_under_shellcheck():
    """actionlint does not look inside a composite action."""
    command = [tool("shellcheck"), "--shell=bash", "-"]
    for step in load(ACTION / "action.yml")["runs"]["steps"]:
        script = step.get("run", "")
        result = subprocess.run(command, input=script, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stdout
        assert "${{" not in script


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
def test_least_privilege_and_safe_for_forks(path):
    workflow = load(path)
    triggers = workflow[True].keys()  # YAML reads the key `on` as true
    assert triggers <= {"push", "pull_request", "schedule", "workflow_dispatch"}
    assert workflow["permissions"] == {"contents": "read"}
    assert "secrets." not in path.read_text(encoding="utf-8")
    for job in workflow["jobs"].values():
        if "permissions" in job:
            assert triggers == {"workflow_dispatch"}
        for step in job["steps"]:
            assert "${{" not in step.get("run", "")
            if step.get("uses", "").startswith("actions/checkout"):
                assert step["with"]["persist-credentials"] is False
            if step.get("uses", "").endswith("actions/memprofile"):
                assert "permissions" not in job
                assert step["with"]["device"] != "auto"
                assert step["with"].keys() <= load(ACTION / "action.yml")["inputs"].keys()


def test_proposing_baselines_pushes_a_branch_only_when_figures_changed(tmp_path):
    def git(*arguments, cwd=tmp_path):
        return subprocess.check_output(["git", *arguments], cwd=cwd, text=True)

    git("init", "--quiet", "--bare", "origin")
    git("clone", "--quiet", "origin", "clone")
    gh = tmp_path / "bin/gh"  # a stand-in that prints its arguments
    gh.parent.mkdir()
    gh.write_text('#!/bin/sh\necho "gh $*"\n')
    gh.chmod(0o755)
    write_report(report(record(against=[], outcome="passed")), "json", f"{tmp_path}/temp/reports/")
    steps = load(GITHUB / "workflows/propose-baselines.yml")["jobs"]["propose"]["steps"][-2:]
    env = {
        "PATH": os.pathsep.join([str(gh.parent), str(Path(sys.executable).parent), PATH]),
        "GITHUB_RUN_ID": "7",
        "GITHUB_RUN_ATTEMPT": "1",
        "GITHUB_REF_NAME": "feature",
        "GIT_CONFIG_GLOBAL": os.devnull,
    }

    first, second = (Job(tmp_path / "clone", tmp_path / "temp", env) for _ in range(2))
    assert first.run_steps(steps).status == 0, first.log
    assert "gh pr create --base feature --head baselines/7-1" in first.log
    assert (tmp_path / "temp/body").read_text().startswith("    added tests/test_x.py::test_a")
    pushed = git("ls-tree", "-r", "--name-only", "baselines/7-1", cwd=tmp_path / "origin")
    assert pushed == "baselines/tests/test_x.json\n"

    assert second.run_steps(steps).status == 0, second.log
    assert "up to date" in second.summary
    assert "gh " not in second.log
