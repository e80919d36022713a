"""The action on a pull request, in the shallow clone that actions/checkout makes."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from pytest_memprofile._reports import read_report
from tests.github.runner import ACTION, Job, git
from tests.project import Project
from tests.reports.parsing import workflow_commands
from tests.reports.suites import ENCODER, write_suite

FOLDER = "my project"
HOARDS = ENCODER.replace('"REGRESS" in os.environ', "True")


class Repository:
    """A project below its repository's root."""

    def __init__(self, path):
        self.path, self.origin, self.clone = path, path / "origin", path / "clone"
        self.project = Project(self.origin / FOLDER)
        write_suite(self.project, modules=2, each=1)
        git(self.origin, "init", "--quiet", "--initial-branch=main")
        self.root = self.commit()
        self.main = self.commit()

    def commit(self):
        git(self.origin, "add", "--all")
        git(self.origin, "commit", "--quiet", "--allow-empty", "--message=change")
        return git(self.origin, "rev-parse", "HEAD")

    def propose(self, files):
        """Check out the merge of a branch of two commits. A file with no text is removed."""
        git(self.origin, "switch", "--quiet", "--force-create", "feature", self.root)
        for name, text in files.items():
            if text:
                self.project.write(name, text)
            else:
                (self.project.path / name).unlink()
        self.commit()
        self.commit()
        git(self.origin, "switch", "--quiet", "--force-create", "merge", "main")
        git(self.origin, "merge", "--quiet", "--no-ff", "--message=merge", "feature")
        return self.check_out("merge")

    def check_out(self, branch):
        shutil.rmtree(self.clone, ignore_errors=True)
        url = self.origin.as_uri()
        git(self.path, "clone", "--quiet", "--depth=1", f"--branch={branch}", url, self.clone)
        self.sha = git(self.clone, "rev-parse", "HEAD")
        return self

    def run(self, event="pull_request", *, env=None, context=None, without=None, **inputs):
        env = {
            "GITHUB_EVENT_NAME": event,
            "GITHUB_SHA": self.sha,
            "MEMPROFILE_CACHE_DIR": str(self.path / "cache"),
            **(env or {}),
        }
        job = Job(self.clone, self.path / "temp", self.project.environment(env), context)
        defaults = {"device": "virtual:2GiB", "python": sys.executable, "install": "false"}
        return job.run_action(without=without, working_directory=FOLDER, **defaults | inputs)

    def plan(self, *arguments, **options):
        """Every step but the gate itself."""
        return self.run(*arguments, without="Run the gate", **options)


def base_of(job):
    assert job.status == 0
    return job.context.get("steps.plan.outputs.base")


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path)


@pytest.mark.parametrize(
    ("event", "against", "compares"),
    [
        ("pull_request", "auto", True),
        ("pull_request", "baselines", False),
        ("push", "auto", False),
        ("push", "base", True),
        ("workflow_dispatch", "auto", False),
    ],
)
def test_the_base_is_the_first_parent_and_is_fetched(repository, event, against, compares):
    job = repository.propose({}).plan(event, against=against)
    assert base_of(job) == (repository.main if compares else None)
    assert ("cache/restore" in job.used) == compares
    if compares:
        assert git(repository.clone, "merge-base", "HEAD", repository.main) == repository.main


def test_a_merge_queue_names_its_base(repository):
    """One that rebases has the pull request's own commit as the first parent."""
    context = {"github.event.merge_group.base_sha": repository.root}
    job = repository.propose({}).check_out("feature").plan("merge_group", context=context)
    assert base_of(job) == repository.root


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"baselines/tests/test_0.json": "{}"}, {}),
        ({"pytest.ini": "[pytest]\nmemprofile_baselines = figures"}, {}),
        ({"pyproject.toml": "[tool.pytest]\naddopts = ['--memprofile-baselines=figures']"}, {}),
        ({}, {"tests": "--memprofile-baselines figures"}),
        ({}, {"env": {"PYTEST_ADDOPTS": "--memprofile-baselines=figures"}}),
    ],
)
def test_a_project_that_stores_baselines_keeps_them(repository, files, options):
    job = repository.propose(files).plan(**options)
    assert base_of(job) is None
    assert "against stored baselines" in job.log
    assert base_of(repository.plan(against="base", **options)) == repository.main


def assert_refused(job, reason):
    assert (job.status, job.used) == (2, {})
    [error] = workflow_commands(job.log)
    assert reason in error


def test_a_pull_requests_own_head_is_refused(repository):
    merge = repository.propose({}).sha
    job = repository.check_out("feature").plan(env={"GITHUB_SHA": merge})
    assert_refused(job, "needs the merge commit")


def test_a_folder_that_is_no_clone_is_refused(repository):
    shutil.rmtree(repository.propose({}).clone / ".git")
    assert_refused(repository.plan(), "needs a clone")


def test_a_first_commit_is_refused(repository):
    git(repository.origin, "branch", "first", repository.root)
    assert_refused(repository.check_out("first").plan("push", against="base"), "no parent")


def test_the_remote_is_needed_only_for_a_base_that_the_clone_lacks(repository):
    git(repository.propose({}).clone, "remote", "remove", "origin")
    assert_refused(repository.plan(), "could not fetch the base")
    git(repository.clone, "fetch", "--quiet", "--depth=2", repository.origin.as_uri(), "merge")
    assert base_of(repository.plan()) == repository.main


def test_a_push_saves_what_its_pull_requests_restore(repository):
    pushed = repository.check_out("main").plan("push", against="base").used["cache/save"]
    proposed = repository.propose({}).plan().used
    wanted = proposed["cache/restore"]
    for saved in (pushed, proposed["cache/save"]):
        assert saved["key"].startswith(wanted["key"])
        assert saved["path"] == wanted["path"]
    other_job = repository.plan(device="virtual:4GiB").used["cache/restore"]
    assert not pushed["key"].startswith(other_job["key"])


def test_only_old_runs_are_dropped(repository):
    runs = Path(repository.propose({}).plan().used["cache/save"]["path"])
    for name in ("old.json", "new.json"):
        (runs / name).touch()
    os.utime(runs / "old.json", (0, 0))
    repository.plan()
    assert [file.name for file in runs.iterdir()] == ["new.json"]


@pytest.mark.parametrize(
    ("python", "device", "builds"),
    [("", "virtual:910b3", True), ("python", "virtual:910b3", False), ("", "npu", False)],
)
def test_an_environment_is_built_only_for_a_virtual_device(monkeypatch, python, device, builds):
    inputs = {"PYTHON": python, "DEVICE": device, "PACKAGES": "av\n'x<2"}
    for name, value in inputs.items():
        monkeypatch.setenv(f"MEMPROFILE_ACTION_{name}", value)
    options = runpy.run_path(ACTION / "gate.py")["where"]()
    assert (f"--python={sys.executable}" not in options) == builds
    assert {"--with=av", "--with='x<2"} <= set(options)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Its main branch has been pushed, so the real gate has measured the base."""
    repository = Repository(tmp_path_factory.mktemp("repository"))
    repository.project.write("encoder.py", f"{ENCODER}\n    # changed")
    repository.root = repository.main = repository.commit()
    job = repository.check_out("main").run("push", against="base", report_only="true")
    assert job.status == 0
    assert job.summary.startswith("## ✅ Memory gate passed")
    return repository


@pytest.mark.long
def test_a_regression_fails_with_the_base_from_the_cache_until_it_is_accepted(measured):
    job = measured.propose({"encoder.py": HOARDS}).run()
    assert job.status == 1
    assert "from the cache" in job.log.partition("head: ")[0]
    assert job.summary.startswith("## ❌ Memory gate failed")
    assert any(f"::error file={FOLDER}/encoder.py," in line for line in workflow_commands(job.log))
    assert "cache/save" in job.used

    job = measured.run(report_only="true")
    assert job.status == 0
    assert "would fail (report only)" in job.summary
    assert {command.split()[0] for command in workflow_commands(job.log)} == {"::warning"}
    assert read_report(Path(job.used["upload-artifact"]["path"], "report.json")).report_only


@pytest.mark.long
def test_a_change_that_reaches_no_test_passes(measured):
    job = measured.propose({"README.md": "Words."}).run()
    assert job.status == 0
    assert "2 left out" in job.summary


@pytest.mark.long
def test_a_removed_test_fails_until_it_is_accepted(measured):
    assert measured.propose({"tests/test_1.py": None}).run().status == 2
    assert measured.run(report_only="true").status == 0


@pytest.mark.long
def test_a_head_that_cannot_run_is_never_accepted(measured):
    job = measured.propose({"conftest.py": "import no_such_module"}).run(report_only="true")
    assert job.status == 2
    assert job.summary.startswith("## ❌ Could not compare")


def test_arguments_that_compare_refuses_are_never_accepted(repository):
    job = repository.propose({}).run(tests="--update-baselines", report_only="true")
    assert job.status == 2
    assert "without a memory report" in job.summary
