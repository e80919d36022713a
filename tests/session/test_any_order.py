"""Shuffle, select and mark the tests of shared instances: verdicts and baselines stay the same.

Each variant is a module of its own, so that one pytest run judges them all.
"""

import json
import random

import pytest

from tests.session.suites import write_suite

pytestmark = pytest.mark.slow

FIXTURES = """
FAULT, HOARD = {fault!r}, []

class Model(Encoder):
    def __init__(self, width):
        super().__init__(width, depth=3)
        self.table = block_of(16 * MiB)
        if width == 16 and FAULT == "start-up":
            block_of(32 * MiB)
        if width == 16 and FAULT == "teardown":
            HOARD.append(self.table)

@pytest.fixture(scope="module")
def small(memprofile_module):
    return memprofile_module.start(Model, 16)

@pytest.fixture(scope="module")
def large(memprofile_module):
    model = memprofile_module.start(Model, 256)
    model.encode(512)
    return model

@pytest.fixture(scope="module")
def reference(small):
    return small.encode(8192)
"""
TESTS = {
    "small": "def test_small(small): small.encode(2)",
    "large": "def test_large(large): large.encode(2)",
    "both": "def test_both(large, small): small.encode(2), large.encode(2)",
    "idle": "def test_idle(small): assert small.width == 16",
    "derived": "def test_derived(reference): pass",
    "own": "def test_own(memprofile): memprofile.start(Model, 8).encode(2)",
    "unrelated": "def test_unrelated(): pass",
}
USERS_OF_SMALL = ("small", "both", "idle", "derived")
MARKS = (
    "@pytest.mark.xfail\n",
    "@pytest.mark.memprofile(enabled=False)\n",
    "@pytest.mark.skip\n",
    "@pytest.mark.left_out\n",
)
VARIANTS = 5
OPTIONS = ("-m", "not left_out", "-W", "ignore::pytest.PytestUnknownMarkWarning", "--tb=short")


def write_variant(project, name, seed, fault=None):
    """Return the tests that run unmarked."""
    chance = random.Random(seed)
    order = chance.sample(list(TESTS), len(TESTS))
    marks = {test: chance.choice(MARKS) if chance.random() < 0.5 else "" for test in order}
    # Something must start the instance that is at fault, though its verdicts need not count.
    marks[chance.choice(USERS_OF_SMALL)] = chance.choice(("", *MARKS[:2]))
    tests = "\n".join(marks[test] + TESTS[test] for test in order)
    write_suite(project, FIXTURES.format(fault=fault) + tests, f"{name}.py")
    return {f"test_{test}" for test in order if not marks[test]}


@pytest.fixture(scope="module")
def recorded(module_project):
    """The baselines of the plain suite, and of each variant with the tests that it ran."""
    write_suite(module_project, FIXTURES.format(fault=None) + "\n".join(TESTS.values()))
    ran = [write_variant(module_project, f"test_{seed}", seed) for seed in range(VARIANTS)]
    assert module_project.update(*OPTIONS).status == 0
    files = {  # each variant has its own copy of the model, whose places are named after it
        name: json.loads(data.replace(name.replace(".json", ".py").encode(), b"model.py"))["tests"]
        for name, data in module_project.baselines().items()
    }
    variants = [(files.get(f"test_{seed}.json", {}), tests) for seed, tests in enumerate(ran)]
    return files["test_suite.json"], variants


def store(project, name, entries):
    project.write(f"baselines/{name}.json", json.dumps({"format": 1, "tests": entries}))


def test_every_variant_records_the_same_baselines(recorded):
    whole, variants = recorded
    assert set(whole) == {f"test_{name}" for name in TESTS} - {"test_unrelated"}
    for entries, tests in variants:
        assert entries == {test: whole[test] for test in tests & whole.keys()}


def test_a_healthy_suite_always_passes_and_pruning_deletes_nothing(project, recorded):
    for seed in range(VARIANTS, 2 * VARIANTS):
        write_variant(project, f"test_{seed}", seed)
        store(project, f"test_{seed}", recorded[0])
    before = project.baselines()
    assert project.gate(*OPTIONS).status == 0
    assert project.gate("--memprofile-prune", "-k", "not small and not own", *OPTIONS).status == 0
    assert project.baselines() == before


def test_a_fault_never_passes(project, recorded):
    faults = {f"test_{seed}": ("start-up", "teardown")[seed % 2] for seed in range(2 * VARIANTS)}
    for seed, (name, fault) in enumerate(faults.items()):
        write_variant(project, name, seed, fault)
        store(project, name, recorded[0])
    only_expected = "@pytest.mark.xfail\n" + TESTS["small"]
    write_suite(project, FIXTURES.format(fault="start-up") + only_expected, "test_xfail.py")
    store(project, "test_xfail", recorded[0])
    run = project.gate(*OPTIONS)
    assert run.status == 1
    for name, fault in {**faults, "test_xfail": "start-up"}.items():
        failed = {
            verdict["check"]
            for test in run.report["tests"]
            if test["path"] == f"{name}.py"
            if test["outcome"] == "failed"
            or f"FAILED in the teardown of {test['id']}\n" in run.output
            for verdict in test["verdicts"]
            if verdict["status"] == "fail"
        }
        assert failed == {"load_peak" if fault == "start-up" else "teardown"}, name


def test_entries_as_the_first_release_stored_them_pass_in_any_selection(project, recorded):
    whole = json.loads(json.dumps(recorded[0]))
    for test in ("test_idle", "test_derived", "test_both"):
        del whole[test]
    for test, devices in whole.items():
        for instances in devices.values():
            figures = instances.pop("Model")
            for name in ("context", "places", "buffers_bytes", "refused_bytes", "calls", "left"):
                figures.pop(name, None)
            figures["growth_bytes_per_layer"].pop("warm_up", None)
            figures["startup_peak_bytes"] = figures["weights_bytes"]
            instances[{"test_large": "Model-2", "test_own": "Model-3"}.get(test, "Model")] = figures
    chosen = [["small", "large", "idle", "own"], ["large"], ["idle"], ["own"]]
    for number, tests in enumerate(chosen):
        source = FIXTURES.format(fault=None) + "\n".join(TESTS[test] for test in tests)
        write_suite(project, source, f"test_{number}.py")
        store(project, f"test_{number}", whole)
    assert project.gate().status == 0
