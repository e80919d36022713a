"""The comment's steps, against a stand-in for `gh` that keeps the comments in a file."""

import json
import os
import sys
from pathlib import Path

import pytest

from pytest_memprofile._reports import write_report
from tests.github.runner import COMMENT, Job
from tests.reports.parsing import rendered_markdown
from tests.reports.samples import hostile_report, record, regression, report

SHA = "a" * 40
BRANCH = "fix/$(touch${IFS}ran)&state=closed"
PASSED, FAILED = report(record()), report(regression())

GH = f"""#!{sys.executable}
import argparse, json, pathlib, sys

parser = argparse.ArgumentParser()
parser.add_argument("path")
parser.add_argument("--method", default="GET")
parser.add_argument("--paginate", action="store_true")
parser.add_argument("--silent", action="store_true")
parser.add_argument("-f", action="append")
parser.add_argument("-F")
args = parser.parse_args(sys.argv[2:])
file = pathlib.Path(__file__).with_name("state.json")
state = json.loads(file.read_text())
comments = state["comments"]
body = args.F and pathlib.Path(args.F.removeprefix("body=@")).read_text(encoding="utf-8")

match args.method, args.path.removeprefix("repos/org/project/").split("/"):
    case method, path if [method, path[-1]] == state["refused"]:
        raise SystemExit("gh: HTTP 502")
    case "GET", ["pulls"] if args.f == ["state=open", {f"head=fork:{BRANCH}"!r}]:
        print(json.dumps(state["pulls"]))
    case "GET", ["issues", "5", "comments"]:
        pages = [[comment] for comment in comments] or [[]]
        print(*map(json.dumps, pages if args.paginate else pages[:1]))
    case "POST", ["issues", "5", "comments"]:
        comments.append(dict(id=len(comments), user=dict(login="github-actions[bot]"), body=body))
    case "PATCH", ["issues", "comments", number]:
        comments[int(number)]["body"] = body
    case _:
        raise SystemExit("gh: HTTP 404")
file.write_text(json.dumps(state))
"""


def pull(number=5, sha=SHA, repository=2):
    return {"number": number, "head": {"sha": sha, "repo": {"id": repository}}}


class Repository:
    def __init__(self, path):
        self.path = path
        self.state = {"pulls": [pull()], "comments": [], "refused": None}
        self.jobs = 0
        (path / "gh").write_text(GH)
        (path / "gh").chmod(0o755)

    def comment(self, saved, *, artifact="memprofile", trigger="workflow_run", bare=False, **run):
        """Run the action after a fork's gate, whose artifact has `saved` as its report."""
        self.jobs += 1
        temp = self.path / f"temp-{self.jobs}"
        download = temp / "memprofile-artifacts" / artifact
        download.mkdir(parents=True)
        (download / "report.md").write_text("# Forged")
        if isinstance(saved, str):
            (download / "report.json").write_text(saved)
        elif saved:
            write_report(saved, "json", str(download / "report.json"))
        if not bare:
            (temp / "memprofile-venv").symlink_to(Path(sys.executable).parents[1])

        run = {
            "id": 100,
            "run_attempt": 1,
            "event": "pull_request",
            "conclusion": "failure",
            "html_url": "https://example.com/run",
            "head_sha": SHA,
            "head_branch": BRANCH,
            "head_repository": {"id": 2, "owner": {"login": "fork"}},
            "pull_requests": [],
        } | run
        (temp / "event.json").write_text(json.dumps({"workflow_run": run}))
        (self.path / "state.json").write_text(json.dumps(self.state))
        env = {
            "PATH": os.pathsep.join([str(self.path), os.environ["PATH"]]),
            "GITHUB_EVENT_NAME": trigger,
            "GITHUB_EVENT_PATH": str(temp / "event.json"),
            "GITHUB_REPOSITORY": "org/project",
        }
        job = Job(self.path, temp, env)
        without = None if bare else "Install pytest-memprofile"
        job.run_action(COMMENT, without=without, artifact=artifact)
        if "download-artifact" in job.used:
            assert job.used["download-artifact"]["path"] == str(download)
        self.state = json.loads((self.path / "state.json").read_text())
        return job

    @property
    def bodies(self):
        return [comment["body"] for comment in self.state["comments"]]


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path)


def test_one_comment_is_posted_and_then_edited(repository):
    assert repository.comment(FAILED).status == 0
    [body] = repository.bodies
    assert "## ❌ Memory gate failed" in body
    assert f"on {SHA}, which ended in failure" in body

    assert repository.comment(PASSED, id=101, conclusion="success").status == 0
    [body] = repository.bodies
    assert "## ✅" in body


@pytest.mark.parametrize(
    ("run", "attempt", "replaces"),
    [(99, 3, False), (100, 1, False), (100, 2, True), (100, 10, True), (1000, 1, True)],
)
def test_an_older_run_never_replaces_a_newer(repository, run, attempt, replaces):
    repository.comment(FAILED, id=100, run_attempt=2)
    assert repository.comment(PASSED, id=run, run_attempt=attempt).status == 0
    [body] = repository.bodies
    assert ("## ✅" in body) == replaces


@pytest.mark.parametrize(
    "pulls",
    [[], [pull(sha="b" * 40)], [pull(repository=3)], [pull(), pull(number=6)]],
    ids=["closed", "pushed to since", "another fork", "two bases"],
)
def test_only_the_one_pull_request_at_the_runs_commit_gets_a_comment(repository, pulls):
    repository.state["pulls"] = pulls
    job = repository.comment(FAILED)
    assert (job.status, job.used, repository.bodies) == (0, {}, [])
    assert "no single open pull request" in job.log


@pytest.mark.parametrize(
    "run", [{"conclusion": "skipped"}, {"conclusion": "cancelled"}, {"event": "push"}], ids=str
)
def test_a_run_with_no_verdict_says_nothing(repository, run):
    assert (repository.comment(None, **run).status, repository.bodies) == (0, [])


@pytest.mark.parametrize("saved", [None, "# Forged"], ids=["missing", "unreadable"])
def test_a_run_with_no_report_replaces_a_pass(repository, saved):
    repository.comment(PASSED)
    assert repository.comment(saved, id=101).status == 0
    [body] = repository.bodies
    assert "no readable memory report" in body
    assert "Forged" not in body


def test_what_a_fork_writes_stays_text(repository):
    name = "<img src=x> [link](x) $(touch ran) `touch ran`\nEND\n"
    assert repository.comment(hostile_report(name)).status == 0
    page = rendered_markdown(repository.bodies[0])
    assert "<img src=x> [link](x) $(touch ran)" in page.text
    assert (page.tags.count("img"), page.tags.count("a")) == (0, 1)  # the link to the run
    assert "Forged" not in page.text
    assert not (repository.path / "ran").exists()


def test_other_comments_are_left_alone(repository):
    repository.comment(FAILED, id=999)
    repository.state["comments"][0]["user"]["login"] = "someone"
    repository.comment(FAILED, id=999, artifact="memprofile-npu")
    others = repository.bodies

    repository.comment(FAILED)
    repository.comment(PASSED, id=101)
    *untouched, ours = repository.bodies
    assert (untouched, len(others)) == (others, 2)
    assert "## ✅" in ours


@pytest.mark.parametrize("call", ["GET pulls", "GET comments", "POST comments"])
def test_a_failed_call_fails_the_job_and_posts_nothing(repository, call):
    repository.state["refused"] = call.split()
    assert repository.comment(FAILED).status != 0
    assert repository.bodies == []


def test_refuses_to_run_beside_a_pull_requests_code(repository):
    job = repository.comment(FAILED, trigger="pull_request")
    assert (job.status, repository.bodies) == (2, [])
    assert "on workflow_run" in job.log


@pytest.mark.slow
def test_installs_its_own_revision(repository):
    assert repository.comment(FAILED, bare=True).status == 0
    assert "Memory gate failed" in repository.bodies[0]
