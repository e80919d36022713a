"""The action's steps, run here with the real gate and stored baselines."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pytest_memprofile._reports import read_report
from tests.github.runner import Job
from tests.project import Project
from tests.reports.parsing import Page, rendered_markdown, workflow_commands
from tests.reports.suites import write_suite

NAME = "<script>|`\n::error::视觉"
SHOWN = NAME.replace("\n", "\\n")
HOSTILE_SUITE = f"""
    import pytest
    from encoder import encode


    @pytest.mark.memprofile(max_layer_growth="1 KiB")
    @pytest.mark.parametrize("name", [{NAME!r}])
    def test_named(memprofile, name):
        encode(memprofile, name=name)
"""
RAW_IDS = "disable_test_id_escaping_and_forfeit_all_rights_to_community_support=true"


def run_action(workspace, env=None, **inputs):
    env = Project(workspace).environment({"GITHUB_EVENT_NAME": "push", **(env or {})})
    defaults = {"device": "virtual:2GiB", "python": sys.executable, "install": "false"}
    return Job(workspace, workspace / "temp", env).run_action(**defaults | inputs)


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    """A regression under a hostile name, in a project below the repository's root."""
    workspace = tmp_path_factory.mktemp("workspace")
    project = Project(workspace / "my project")
    write_suite(project, modules=0, each=0)
    project.write("my tests/test_x.py", HOSTILE_SUITE)
    tests = f"'my tests' -o {RAW_IDS} '--junitxml=$(touch ran).xml'"
    return run_action(workspace, {"REGRESS": "1"}, working_directory="my project", tests=tests)


def test_a_regression_fails_the_job_and_is_still_reported(failed):
    assert failed.status == 1
    assert failed.summary.startswith("## ❌ Memory gate failed")
    [upload] = failed.used.values()
    assert upload["name"] == "memprofile"
    uploaded = sorted(file.name for file in Path(upload["path"]).iterdir())
    assert uploaded == ["report.html", "report.json", "report.md"]


def test_the_annotation_is_on_the_tests_line(failed):
    place = "::error file=my project/my tests/test_x.py,line=6,title=memprofile layer_growth"
    assert any(line.startswith(place) for line in workflow_commands(failed.log))


def test_inputs_are_never_run_as_code(failed):
    assert not (failed.workspace / "my project/ran").exists()
    assert (failed.workspace / "my project/$(touch ran).xml").exists()


def test_a_hostile_name_comes_out_as_text_in_every_report(failed):
    reports = Path(failed.used["upload-artifact"]["path"])
    test_id = "my tests/test_x.py::test_named[{}]"
    [test] = read_report(reports / "report.json").tests
    assert (test.id, test.instances[0].name) == (test_id.format(NAME), NAME)

    html = Page((reports / "report.html").read_text(encoding="utf-8"))
    for page in (html, rendered_markdown(failed.summary)):
        assert "script" not in page.tags
        assert test_id.format(SHOWN) in page.text

    junit = ElementTree.parse(failed.workspace / "my project/$(touch ran).xml")
    assert f"memprofile.{SHOWN}.peak_bytes" in {p.get("name") for p in junit.iter("property")}

    # pytest's own lines hold the id as it is, which is why pytest escapes ids by default.
    ours = failed.log.partition("= memprofile =")[2].partition("= short test summary")[0]
    assert test_id.format(SHOWN) in ours
    assert workflow_commands(ours) == []


def test_a_pytest_that_cannot_start_fails_the_job_and_says_so(tmp_path):
    job = run_action(tmp_path, tests="--no-such-option")
    assert job.status == pytest.ExitCode.USAGE_ERROR
    assert "without a memory report" in job.summary


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"device": ""}, "name a device"),
        ({"report_only": "yes"}, "true or"),
        ({"against": "main"}, "auto, base or baselines"),
    ],
)
def test_bad_inputs(tmp_path, inputs, reason):
    job = run_action(tmp_path, **inputs)
    assert (job.status, job.summary, job.used) == (2, "", {})
    assert reason in job.log


def test_a_run_that_measures_nothing_fails(project):
    project.write("test_plain.py", "def test_plain(): pass")
    job = run_action(project.path)
    assert job.status == 1
    assert "nothing was measured" in job.summary


@pytest.mark.slow
def test_report_only_warns_and_passes(project):
    write_suite(project, modules=1, each=1)
    job = run_action(project.path, report_only="true", artifact="")
    assert (job.status, job.used) == (0, {})
    assert "would fail (report only)" in job.summary
    assert {command.split()[0] for command in workflow_commands(job.log)} == {"::warning"}


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--without-pip",)], ids=["pip", "uv"])
def test_installs_its_own_revision_into_a_bare_environment(project, options):
    subprocess.run([sys.executable, "-m", "venv", *options, project.path / ".venv"], check=True)
    project.write("test_plain.py", "def test_plain(): pass")
    inputs = {"python": ".venv/bin/python", "tests": "-o memprofile_require_measurement=false"}
    with_uv = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
    job = run_action(project.path, {"PYTHONPATH": "", "PATH": with_uv}, install="true", **inputs)
    assert job.status == 0
    assert "Nothing was measured" in job.summary
