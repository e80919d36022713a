"""The fixture's instances, tested from inside a gated run in which vLLM cannot be imported."""

import pytest

from tests.project import names_of_tests
from tests.session.suites import write_suite

SUITE = """
from pytest_memprofile import InstanceError, MemprofileError
import beside_the_test, gc

both = pytest.mark.parametrize("process", ["same", "separate"])
HANDED_OVER = []

class Odd(Exception):
    def __init__(self, needs, two): super().__init__(needs)

def fail_deep_inside(model, kind):
    raise kind

@both
def test_calls_methods_attributes_and_run(memprofile, process):
    model = memprofile.start(Encoder, 32, depth=4, process=process, env={"GREETING": "hello"})
    assert model(torch.rand(2, 32)).shape == (2, 32)
    assert isinstance(model.encode(tokens=2), float)
    assert model.width == 32
    assert model.run(lambda m, n: len(m.blocks) + n, 1) == 5
    assert model.run(beside_the_test.greeting) == "hello"
    assert "GREETING" not in os.environ
    assert (model.profile.pid == os.getpid()) == (process == "same")
    assert model.profile.weights_bytes == sum(p.nbytes for p in Encoder(32, 4).parameters())
    model.close()
    model.close()
    assert model.profile.requests.count == 4
    with pytest.raises(InstanceError, match="closed"):
        model.encode()

def test_default_names_are_numbered_and_stated_ones_unique(memprofile):
    assert [memprofile.start(Encoder, 8).name for _ in range(2)] == ["Encoder", "Encoder-2"]
    with pytest.raises(MemprofileError, match="already has"):
        memprofile.start(Encoder, name="Encoder")

@pytest.mark.parametrize("bad", [{"process": "no"}, {"fraction": 4}, {"timeout": 0}, {"name": ""}])
def test_bad_arguments(memprofile, bad):
    with pytest.raises(MemprofileError, match=next(iter(bad))):
        memprofile.start(Encoder, **bad)

def test_vllm_says_how_to_install_it(memprofile):
    with pytest.raises(MemprofileError, match="pip install"):
        memprofile.vllm("any")

def test_a_byte_stays_its_allocators(memprofile):
    giver, taker = (memprofile.start(list, name=name) for name in ("giver", "taker"))
    giver.run(lambda _: HANDED_OVER.append(block_of(8 * MiB)))
    taker.run(lambda _: HANDED_OVER.clear())
    assert [(p.peak_bytes, p.phases[-1].end_bytes) for p in (giver.profile, taker.profile)] == [
        (8 * MiB, 0), (0, 0)
    ]

def test_a_cycle_is_given_back_although_a_neighbour_froze_the_heap(memprofile):
    instance = memprofile.start(lambda: [block_of(64 * MiB)])
    instance.run(lambda cycle: cycle.append(cycle))
    gc.freeze()  # as vLLM does once it has started

def test_two_watches_at_once(memprofile):
    small, large = Encoder(32, 4), Encoder(32, 4)
    with memprofile.watch(small) as a, memprofile.watch(large) as b:
        small(torch.rand(1, 32))
        large(torch.rand(100, 32))
    assert 0 < 50 * a.profile.activation_bytes < b.profile.activation_bytes

def test_processes_share_the_device_and_the_dead_give_it_back(memprofile):
    first = memprofile.start(block_of, 1500 * MiB, process="separate")
    with pytest.raises(torch.OutOfMemoryError):
        memprofile.start(block_of, 1500 * MiB, process="separate")
    with pytest.raises(InstanceError, match="killed by SIGKILL"):
        first.run(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    assert memprofile.start(block_of, 1500 * MiB).profile.weights_bytes == 1500 * MiB

def test_an_exception_comes_back_with_its_traceback(memprofile):
    model = memprofile.start(list, process="separate")
    with pytest.raises(KeyError) as raised:
        model.run(fail_deep_inside, KeyError)
    assert "in fail_deep_inside" in str(raised.value.__cause__)
    with pytest.raises(InstanceError, match="Odd: 1"):
        model.run(lambda m: fail_deep_inside(m, Odd(1, 2)))
    with pytest.raises(InstanceError, match="SystemExit"):
        model.run(fail_deep_inside, SystemExit)
    with pytest.raises(MemprofileError, match="cannot be pickled"):
        model.run(lambda _: (n for n in ()))
    with pytest.raises(MemprofileError, match="cannot be pickled"):
        model.append(n for n in ())
    assert model.copy() == []

def hang_here(*_): time.sleep(600)
def crash(*_): os.kill(os.getpid(), signal.SIGSEGV)
def leave(*_): os._exit(3)

@pytest.mark.parametrize("phase", ["starting", "running", "closing"])
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (hang_here, "no answer in 2 s.*in hang_here"),
        (crash, "SIGSEGV.*in crash"),
        (leave, "status 3"),
    ],
)
def test_a_child_that_hangs_or_dies(memprofile, phase, fault, said):
    def build():
        if phase == "starting":
            fault()
        return type("Engine", (), {"__del__": fault, "work": fault})()

    with pytest.raises(InstanceError, match=f"(?s)(?=.*while {phase}).*{said}"):
        engine = memprofile.start(build, process="separate", timeout=2)
        engine.work() if phase == "running" else engine.close()

def test_a_fork_inside_a_measured_test(memprofile):
    model = Encoder(32, 4)
    with memprofile.watch(model) as watched:
        if (child := os.fork()) == 0:
            block_of(500 * MiB)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        model.encode(2)
    assert 0 < watched.profile.peak_bytes < MiB
"""

SHARED = """
@pytest.fixture(scope="module", params=["same", "separate"])
def shared(request, memprofile_module):
    with memprofile_module.start(Encoder, name=request.param, process=request.param) as model:
        yield model

def test_large(shared): shared.encode(2048)
def test_small(shared): shared.encode(2)
"""


@pytest.fixture(scope="module")
def without_vllm(module_project):
    module_project.write("conftest.py", "import sys\nsys.modules['vllm'] = None")
    greeting = "import os\ndef greeting(_): return os.environ['GREETING']"
    module_project.write("beside_the_test.py", greeting)
    write_suite(module_project, SUITE)
    return module_project.check("-rA", "--tb=short", "--show-capture=no")


@pytest.mark.parametrize("name", names_of_tests(SUITE))
def test_inside_the_gate(without_vllm, name):
    assert without_vllm.passed(name), without_vllm.output


def test_a_shared_instance_is_judged_on_each_tests_own_requests(project):
    write_suite(project, SHARED)
    run = project.update("--import-mode=importlib")
    assert run.status == 0
    for process in ("same", "separate"):
        large, small = (run.instance(f"test_{size}[{process}]") for size in ("large", "small"))
        assert (large["first_test"], small["first_test"]) == (True, False)
        assert small["activation_bytes"] * 100 < large["activation_bytes"]
        assert run.verdict(f"test_small[{process}]", "load_peak")["status"] == "not_measured"
    # Whichever test comes first finds start-up figures in its baseline.
    alone = project.gate("-k", "small")
    assert alone.status == 0
    assert alone.verdict("test_small[same]", "load_peak")["status"] == "pass"


def test_a_shared_instance_that_is_not_given_back_fails_the_run(project):
    write_suite(
        project,
        """
        HOARD = []

        def test_it(memprofile_module):
            memprofile_module.start(Encoder, 256, name="shared").run(HOARD.append)
        """,
    )
    run = project.update()
    assert (run.status, run.failures("test_it")) == (1, {("teardown", "shared")})
    assert "test_suite.HOARD" in run.output
    assert project.baselines() == {}
