"""Plain, under xdist or in shards, a suite gets the same verdicts and the same baselines."""

import json
import shutil
import subprocess

import pytest

from pytest_memprofile._baselines.file_format import read_entries
from pytest_memprofile._cli import main
from tests.reports.suites import write_suite

pytestmark = pytest.mark.long

WORKERS = {"-n 2": ("-n", "2"), "two --tx workers": ("--dist=load", "--tx=2*popen")}
REGRESS = {"REGRESS": "1"}

# Each shard takes a slice of every module, so that all of them write to the same files.
SHARDING = """
    import os


    def pytest_collection_modifyitems(items):
        shard, shards = map(int, os.environ.get("SHARD", "0/1").split("/"))
        items[:] = items[shard::shards]
"""


def suite(project, *, modules, each):
    write_suite(project, modules=modules, each=each)
    project.write("conftest.py", SHARDING)


def verdicts(report):
    return {test["id"]: (test["outcome"], test["verdicts"]) for test in report["tests"]}


def in_shards(project, shards, *merge_options, env=None):
    folder, merged = project.path / "shards", project.path / "merged.json"
    shutil.rmtree(folder, ignore_errors=True)
    for shard in range(shards):
        sliced = {"SHARD": f"{shard}/{shards}", **(env or {})}
        project.gate("--memprofile-json=shards/", env=sliced)
    assert main(["merge", str(folder), "-o", str(merged), *merge_options]) == 0
    return json.loads(merged.read_text(encoding="utf-8"))


def recorded_from_shards(project, shards, env=None):
    folder = project.path / "baselines"
    shutil.rmtree(folder)
    in_shards(project, shards, "--update-baselines", f"--baselines={folder}", env=env)
    return project.baselines()


@pytest.mark.slow
def test_a_small_suite(project):
    suite(project, modules=2, each=3)
    plain = project.update(env=REGRESS)
    expected = project.baselines()
    assert (plain.status, len(plain.report["tests"]), len(expected)) == (0, 6, 2)

    shutil.rmtree(project.path / "baselines")
    parallel = project.update("-n", "2", env=REGRESS)
    assert verdicts(parallel.report) == verdicts(plain.report)
    assert project.baselines() == expected

    assert recorded_from_shards(project, 2, REGRESS) == expected


@pytest.mark.slow
def test_two_hundred_tests(project):
    suite(project, modules=5, each=40)
    assert project.update().status == 0
    baselines = project.baselines()
    plain = project.gate(env=REGRESS)
    expected = verdicts(plain.report)
    outcomes = [outcome for outcome, _ in expected.values()]
    assert (plain.status, outcomes.count("passed"), outcomes.count("failed")) == (1, 160, 40)

    for way, options in WORKERS.items():
        shutil.rmtree(project.path / "baselines")
        assert project.update(*options).status == 0, way
        assert project.baselines() == baselines, way
        gated = project.gate(*options, env=REGRESS)
        assert (gated.status, verdicts(gated.report)) == (1, expected), way

    assert recorded_from_shards(project, 4) == baselines
    assert verdicts(in_shards(project, 4, env=REGRESS)) == expected


@pytest.mark.slow
def test_two_updates_of_one_module_at_once_lose_nothing(project):
    suite(project, modules=1, each=6)
    # Both runs have read the folder, and neither has written it, until both reach this point.
    project.write(
        "meeting.py",
        """
        import os, pathlib, time

        import pytest


        @pytest.hookimpl(tryfirst=True)
        def pytest_sessionfinish():
            pathlib.Path(f"{os.getpid()}.arrived").touch()
            deadline = time.monotonic() + 120
            while len(list(pathlib.Path().glob("*.arrived"))) < 2:
                assert time.monotonic() < deadline
                time.sleep(0.001)
        """,
    )
    options = ("-p", "meeting", "--update-baselines", "--memprofile-device=virtual:2GiB")
    runs = [
        subprocess.Popen(
            project.command(*options),
            cwd=project.path,
            env=project.environment({"SHARD": f"{shard}/2"}),
        )
        for shard in range(2)
    ]

    assert [run.wait() for run in runs] == [0, 0]
    assert list(project.baselines()) == ["tests/test_0.json"]
    stored = read_entries(project.path / "baselines/tests/test_0.json")
    assert {key.test for key in stored} == {f"test_encoder[{number}]" for number in range(6)}
