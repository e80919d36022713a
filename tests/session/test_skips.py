"""Skips, xfails, subtests and benchmarks: what is recorded, what fails, and what is listed."""

import json

import pytest

from tests.session.suites import write_suite

pytestmark = pytest.mark.long

SUITE = """
NOW = os.environ.get("NOW", "")

class Engine:
    def __init__(self, fits=True):
        self.weights = block_of(MiB if fits else 4096 * MiB)

    def serve(self, fits=True):
        block_of(MiB if fits else 4096 * MiB)

def serve_or(leave, engine):
    try:
        engine.serve(fits=NOW != "refused")
    except torch.OutOfMemoryError:
        pass
    if NOW:
        leave("too small")

def test_skip(memprofile): serve_or(pytest.skip, memprofile.start(Engine))
def test_xfail(memprofile): serve_or(pytest.xfail, memprofile.start(Engine))

@pytest.mark.xfail(bool(NOW), reason="too small")
def test_marker(memprofile): serve_or(pytest.fail, memprofile.start(Engine))

@pytest.fixture
def engine(memprofile): serve_or(pytest.skip, memprofile.start(Engine))

def test_fixture(engine): pass

class TestShared:
    @pytest.fixture(scope="class")
    @staticmethod
    def shared(memprofile_module):
        try:
            engine = memprofile_module.start(Engine, fits=NOW != "refused", name="shared")
        except torch.OutOfMemoryError:
            pytest.skip("too small")
        yield pytest.skip("too small") if NOW else engine
        engine.close()

    def test_first(self, shared): shared.serve()
    def test_second(self, shared): shared.serve()

class TestUnit(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def gate(self, memprofile): self.memprofile = memprofile

    def test_unit(self): serve_or(self.skipTest, self.memprofile.start(Engine))

def test_never_fits(memprofile):
    try:
        memprofile.start(Engine).serve(fits=False)
    except torch.OutOfMemoryError:
        pytest.skip("too small")

@pytest.mark.skipif(bool(NOW), reason="not today")
def test_never_starts(memprofile): memprofile.start(Engine)

@pytest.mark.skip
def test_unrelated(): pass

@pytest.mark.xfail
def test_marked_xfail(memprofile): memprofile.start(Engine)
"""
SUBTESTS = """
@pytest.mark.parametrize("when", ["always", "now"])
def test_subtests(memprofile, subtests, when):
    model = memprofile.start(torch.nn.Linear, 8, 8)
    for leave in (None, pytest.skip, pytest.xfail):
        with subtests.test():
            if leave and (when == "always" or os.environ.get("NOW")):
                leave("not here")
            model(torch.ones(8))
"""
BENCHMARKS = """
def test_closed(memprofile, benchmark):
    benchmark(lambda: memprofile.start(torch.nn.Linear, 8, 8, name="model").close())

def test_result_is_used(memprofile, benchmark):
    model = benchmark.pedantic(memprofile.start, args=(torch.nn.Linear, 8, 8), rounds=3)
    model(torch.ones(8))

def test_watched(memprofile, benchmark):
    benchmark.pedantic(encode, args=(memprofile,), rounds=3)

def test_nothing_to_measure(benchmark):
    benchmark.pedantic([1].pop, rounds=1)
"""
WHOLE_MODULE = """
if os.environ.get("NOW"):
    pytest.skip("no library", allow_module_level=True)

def test_in_skipped_module(memprofile): encode(memprofile)
"""
LEAVING = {
    *("test_skip", "test_xfail", "test_marker", "test_fixture", "TestUnit::test_unit"),
    *("TestShared::test_first", "TestShared::test_second"),
}
QUICK = ("--benchmark-max-time=0.01", "--benchmark-min-rounds=2", "-rA")


def names(ids):
    return {test.partition("::")[2] for test in ids}


def listed(run):
    return {each["test"].partition("::")[2]: each["reason"] for each in run.report["uncompared"]}


@pytest.fixture(scope="module")
def recorded(module_project):
    write_suite(module_project, BENCHMARKS + SUBTESTS + SUITE)
    write_suite(module_project, WHOLE_MODULE, "test_whole.py")
    return module_project.update(*QUICK)


@pytest.fixture(scope="module")
def stored(recorded, module_project):
    return json.loads(module_project.baselines()["test_suite.json"])["tests"]


@pytest.fixture(scope="module")
def skipping(recorded, module_project):
    return module_project.gate(*QUICK, "--memprofile-markdown=report.md", env={"NOW": "skipped"})


@pytest.fixture(scope="module")
def refused(recorded, module_project):
    return module_project.gate(*QUICK, "-n1", env={"NOW": "refused"})


def test_a_skipped_subtest_does_not_keep_its_test_from_being_recorded(stored, skipping):
    assert "test_subtests[always]" in stored
    assert skipping.test("test_subtests[always]")["outcome"] == "passed"


@pytest.mark.parametrize("test", ["test_closed", "test_result_is_used", "test_watched"])
def test_timed_rounds_add_no_instance(recorded, skipping, refused, test):
    for run in (recorded, skipping, refused):  # xdist turns the timing off
        assert run.passed(test)
        assert len([i for i in run.test(test)["instances"] if i["engine"] != "test"]) == 1


def test_a_benchmark_with_no_instance_gets_no_further_call(recorded):
    assert recorded.passed("test_nothing_to_measure")


def test_an_update_names_the_tests_that_ran_and_were_not_recorded(recorded, stored):
    lines = recorded.output.partition("were not recorded:\n")[2].splitlines()
    assert [line for line in lines[:3] if line.startswith("  ")] == [
        "  test_suite.py::test_marked_xfail: it is marked xfail",
        "  test_suite.py::test_never_fits: it was skipped",
    ]
    assert recorded.status == 0
    assert stored.keys() >= LEAVING
    assert listed(recorded) == {}


def test_other_skips_pass_and_are_listed_if_the_test_has_a_baseline(skipping, module_project):
    assert skipping.status == 0
    reasons = listed(skipping)
    others = {"test_never_starts", "test_in_skipped_module", "test_subtests[now]"}
    assert reasons.keys() == LEAVING | others
    assert reasons["test_skip"].endswith("it was skipped: too small")
    assert reasons["test_xfail"].endswith("it failed as expected: too small")
    assert "got 1 of 3 requests" in reasons["test_subtests[now]"]
    for text in (skipping.output, (module_project.path / "report.md").read_text()):
        assert all(f"::{test}: it has a baseline" in text for test in reasons)


def test_a_skip_after_a_refusal_fails_if_the_test_has_a_baseline(refused):
    assert refused.status == 1
    failed = {
        test for test, outcome in refused.outcomes().items() if outcome in ("failed", "error")
    }
    assert failed == LEAVING
    assert all(refused.verdict(test, "skip")["status"] == "fail" for test in LEAVING)
    assert "skip: Engine ran out of memory" in refused.output
    assert {"test_never_starts", "test_in_skipped_module"} <= listed(refused).keys()


@pytest.mark.slow
def test_diff_fails_them_with_no_stored_baseline(recorded, module_project, command, tmp_path):
    options = ("--memprofile-baselines=none", "--memprofile-report-only", *QUICK)
    head = module_project.gate(*options, env={"NOW": "refused"})
    for name, run in (("base.json", recorded), ("head.json", head)):
        (tmp_path / name).write_text(json.dumps(run.report))
    assert command("diff", "base.json", "base.json").status == 0
    assert command("diff", "base.json", "head.json", "--json", "diff.json").status == 1
    tests = json.loads((tmp_path / "diff.json").read_text())["tests"]
    assert (
        names(t["id"] for t in tests if any(v["check"] == "skip" for v in t["verdicts"])) == LEAVING
    )
