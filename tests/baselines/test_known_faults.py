"""`--memprofile-accept`: a fault is stored with its reason, and then held to its size."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from pytest_memprofile._baselines.known_faults import faults_to_store
from pytest_memprofile._data.figures import figures_of
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Requests, Sleep, Stray, Teardown
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._verdicts import judge
from pytest_memprofile._verdicts.known_faults import accepted
from tests.reports.samples import encoder, engine

SUITE = """
    import os, pytest, torch

    KEPT = []

    def build():
        KEPT.append(torch.empty(int(os.environ["FIRST"]) * 2**18))
        KEPT.insert(0, torch.zeros(int(os.environ["SECOND"]) * 2**18))
        return torch.nn.Linear(4, 4)

    def test_own(memprofile):
        memprofile.start(build)

    @pytest.fixture(scope="module")
    def shared(memprofile_module):
        return memprofile_module.start(build, name="shared")

    def test_one(shared):
        shared(torch.ones(4))

    def test_two(shared):
        shared(torch.ones(4))
"""


def sizes(first, second=0):
    return {"env": {"FIRST": str(first), "SECOND": str(second)}}


def stored(project):
    tests = json.loads(project.baselines()["test_it.json"])["tests"]
    return {
        test: entry.get("known_faults")
        for test, devices in tests.items()
        for instances in devices.values()
        for entry in instances.values()
    }


@pytest.mark.long
def test_the_life_of_a_known_fault(project):
    project.write("test_it.py", SUITE)
    refused = project.update("-k", "own", **sizes(64))
    assert refused.status == 1
    assert project.baselines() == {}

    assert project.gate("--memprofile-accept=issue 7", **sizes(64)).status == 0
    places = {"test_it.py: build: KEPT.append": "64 MiB"}
    fault = {"teardown": {"size": "64 MiB", "reason": "issue 7", "places": places}}
    assert stored(project) == dict.fromkeys(("test_own", "test_one", "test_two"), fault)

    listed = project.gate("-k", "own or one", **sizes(64))
    assert listed.status == 0
    assert listed.output.count("known: issue 7") == 2
    assert "passed with 2 known faults" in listed.output

    before = project.baselines()
    grown = project.update(**sizes(80))
    assert grown.status == 1
    assert "at 64 MiB (issue 7), but it has grown by 16 MiB" in grown.output
    assert stored(project) == dict.fromkeys(("test_own", "test_one", "test_two"), fault)
    (project.path / "baselines/test_it.json").write_bytes(before["test_it.json"])

    joined = project.gate("-k", "own", **sizes(40, 24))
    assert joined.failures("test_own") == {("teardown", "build")}
    assert "but not its 24 MiB at test_it.py: build: KEPT.insert" in joined.output

    gone = project.update(**sizes(0))
    assert gone.status == 0
    assert "a fault of 64 MiB is gone" in gone.output
    assert set(stored(project).values()) == {None}


@pytest.mark.long
def test_a_fault_is_accepted_from_a_report(project):
    project.write("test_it.py", SUITE)
    assert project.gate("-k", "own", **sizes(64)).status == 1
    merge = [sys.executable, "-m", "pytest_memprofile._cli", "merge", "report.json"]
    assert subprocess.run([*merge, "--update-baselines"]).returncode == 1
    assert subprocess.run([*merge, "--update-baselines", "--accept", "issue 7"]).returncode == 0
    assert project.gate("-k", "own", **sizes(64)).status == 0


@pytest.mark.parametrize(("reason", "said"), [(" ", "say why"), ("pytest.ini", "is a path")])
def test_a_reason_is_needed(project, reason, said):
    run = project.gate("--memprofile-accept", reason)
    assert run.status == 4
    assert said in run.output


def leaking(size):
    served = tuple(range(1, 33))
    held = tuple(size * count for count in served)
    return encoder(requests=Requests(32, served, held, (0,) * 32))


def charged(size):
    profile = engine()
    own = profile.sizing.own_bytes
    others = {"others_before_bytes": 999 * MiB, "others_after_bytes": 999 * MiB}
    return replace(profile, sizing=replace(profile.sizing, charged_bytes=own + size, **others))


def recording(size, path="model.layers"):
    [stack] = engine().stacks
    return replace(stack, path=path, growth_bytes_per_layer=size, autograd=True)


FAULTS = {
    "fraction": lambda size: engine(excess=size),
    "neighbour": charged,
    "request_leak": leaking,
    "layer_growth": lambda size: engine(stacks=(recording(size),)),
    "teardown": lambda size: encoder(engine="factory", teardown=Teardown(size)),
    "sleep": lambda size: engine(sleep=Sleep(1, 924 * MiB - size)),
    "stray_device": lambda size: encoder(strays=(Stray(1, size, "load"),)),
}


def held_to(before, now):
    verdicts = [accepted(v, "why") for v in judge([before], {}, Policy(), recording=True)]
    baseline = replace(figures_of(before), known_faults=faults_to_store((), verdicts))
    return judge([now], {now.key: baseline}, Policy())


@pytest.mark.parametrize("check", FAULTS)
@pytest.mark.parametrize(
    ("size", "status"), [(64, "known"), (48, "known"), (70, "fail"), (0, "pass")]
)
def test_each_kind_of_fault_is_held_to_its_size(check, size, status):
    verdicts = held_to(FAULTS[check](64 * MiB), FAULTS[check](size * MiB))
    assert {verdict.status for verdict in verdicts if verdict.check == check} == {status}


def test_a_known_fault_hides_no_smaller_one():
    large, small = recording(64 * MiB), recording(MiB, "visual.blocks")
    verdicts = held_to(engine(stacks=(large,)), engine(stacks=(large, small)))
    said = {v.status: v.headline for v in verdicts if v.check == "layer_growth"}
    assert said["fail"].startswith("visual.blocks keeps 1 MiB")
    assert said["known"].startswith("model.layers keeps 64 MiB")


@pytest.mark.long
@pytest.mark.parametrize(("old_id", "status"), [("a", 1), ("b", 0)])
def test_a_missing_baseline_fails_beside_a_stale_one(project, old_id, status):
    """As for an engine that is only observed, whose missing baseline otherwise warns."""
    observed = """
        import os, pytest, torch
        from pytest_memprofile._probe.recorder import Recorder

        @pytest.mark.parametrize("case", os.environ["IDS"])
        def test_it(memprofile, monkeypatch, case):
            from dataclasses import replace
            profile = Recorder._profile
            as_observed = lambda recorder: replace(profile(recorder), observed=True)
            monkeypatch.setattr(Recorder, "_profile", as_observed)
            memprofile.start(torch.nn.Linear, 4, 4)
    """
    project.write("test_it.py", observed)
    assert project.update(env={"IDS": old_id}).status == 0
    run = project.gate(env={"IDS": "bc"})
    assert run.status == status
    assert ("which the module no longer has" in run.output) == bool(status)
