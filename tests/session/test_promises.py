"""Whatever a baseline or a marker holds must be measured, or the gate fails."""

import json
import random
from dataclasses import replace

import pytest

from pytest_memprofile._cli import main
from pytest_memprofile._data.figures import SIZES, figures_of
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Sleep, Stack
from pytest_memprofile._verdicts import judge
from pytest_memprofile._verdicts.unmeasured import with_unmeasured
from tests.checks.profiles import CACHE, WEIGHTS, engine
from tests.session.suites import write_suite

pytestmark = pytest.mark.long


def failures(profile, baseline, **policy):
    arguments = [profile], {profile.key: baseline}, Policy(**policy)
    return [v for v in with_unmeasured(judge(*arguments), *arguments) if v.fails]


def removals(profile):
    """The profile less one thing that its baseline holds, for each such thing."""
    for stack in profile.stacks:
        yield replace(profile, stacks=tuple(s for s in profile.stacks if s is not stack))
    for names in (["load"], ["requests"], ["load", "profile_run", "kv_cache"]):
        yield replace(profile, phases=tuple(p for p in profile.phases if p.name not in names))
    for figure in ("budget_bytes", "kv_cache_bytes", "fragmentation_bytes", "sleep"):
        yield replace(profile, **{figure: None})


@pytest.mark.parametrize("seed", range(20))
def test_removing_any_figure_or_stack_fails(seed):
    chance = random.Random(seed)
    places = [(f"stack{n}", phase) for n in range(3) for phase in ("profile_run", "requests")]
    stacks = tuple(
        Stack(
            path, phase, 8, chance.randrange(2**20), mean_growth_bytes_per_layer=chance.randrange(9)
        )
        for path, phase in chance.sample(places, chance.randint(1, len(places)))
    )
    mode = chance.choice(["virtual", "hardware"])
    slept = Sleep(1, WEIGHTS + CACHE, left_bytes=chance.randrange(2**30))
    profile = engine(mode, stacks=stacks, fragmentation_bytes=chance.randrange(2**30), sleep=slept)
    baseline, gone = figures_of(profile), set()
    assert failures(profile, baseline) == []
    for less in removals(profile):
        assert any("was not measured" in v.message for v in failures(less, baseline))
        gone |= {name for name in SIZES if getattr(figures_of(less), name) is None}
    assert gone == set(SIZES) - {"weights_bytes", "refused_bytes"}  # which every profile has


def test_one_replica_may_answer_for_the_requests_of_all():
    busy = engine()
    idle = replace(busy, phases=tuple(p for p in busy.phases if p.name != "requests"))

    def missing(*replicas):
        return with_unmeasured([], replicas, {busy.key: figures_of(busy)}, Policy())

    assert missing(idle, busy) == missing(busy, idle) == []
    assert [verdict.check for verdict in missing(idle, idle)] == ["peak"]


def test_a_check_that_is_turned_off_promises_nothing():
    assert failures(engine(stacks=()), figures_of(engine()), disabled=("layer_growth",)) == []


SUITE = """
GONE = "GONE" in os.environ

class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Encoder(8, 3), Encoder(8, 3)

@pytest.mark.parametrize(
    "what", ["nothing", "both", "one", "requests", "stack", "eager", "fraction", "load"]
)
def test_it(memprofile, what):
    gone = what if GONE else None
    if gone == "both":
        return
    if gone != "one":
        memprofile.start(list, name="other")
    if gone == "load":
        with memprofile.watch(pair := Pair(), name="Pair"):
            pair.first.encode(2), pair.second.encode(2)
        return

    def build():
        pair = Pair()
        if gone == "eager":
            pair.second._compiled_call_impl = pair.second._call_impl  # as Module.compile does
        return pair

    pair = memprofile.start(build, name="Pair", fraction=None if gone == "fraction" else 0.5)
    if gone != "requests":
        pair.first.encode(2)
        if gone != "stack":
            pair.second.encode(2)

@pytest.mark.memprofile(max_layer_growth="1 MiB")
@pytest.mark.parametrize("what", ["instance", "layers"])
def test_limit(memprofile, what):
    if not GONE:
        encode(memprofile)
    elif what == "layers":
        memprofile.start(list, name="encoder")
"""
SAID = {
    "test_it[both]": "holds the instance Pair",
    "test_it[one]": "holds the instance other",
    "test_it[requests]": "holds a peak during requests",
    "test_it[stack]": "holds the growth of second.blocks",
    "test_it[eager]": "now inside a compiled graph",
    "test_it[fraction]": "holds a budget",
    "test_it[load]": "holds a loading overshoot",
    "test_limit[instance]": "max_layer_growth of 1 MiB was not applied",
    "test_limit[layers]": "max_layer_growth of 1 MiB was not applied",
}


def test_a_run_that_measures_less_fails_until_that_is_accepted(project):
    write_suite(project, SUITE)
    assert project.update().status == 0
    run = project.gate(env={"GONE": "1"})
    assert run.outcomes() == {"test_it[nothing]": "passed", **dict.fromkeys(SAID, "failed")}
    for test, text in SAID.items():
        assert any(text in v["message"] for v in run.test(test)["verdicts"]), test
    assert "--memprofile-prune" in run.verdict("test_it[one]", "baseline")["message"]
    # No command is offered that would refuse to record.
    assert "record " not in str(run.test("test_limit[layers]")["verdicts"])

    assert main(["merge", "report.json", "--update-baselines", "--prune"]) == 1  # for the limits
    assert "test_it[both]" not in json.loads(project.baselines()["test_suite.json"])["tests"]
    assert project.gate("-k", "test_it", env={"GONE": "1"}).status == 0
