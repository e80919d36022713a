"""Every byte has an owner and a stored figure: each case is recorded, passes, and then grows."""

import importlib.util
import json

import pytest
import torch

from tests.project import Project
from tests.session.suites import write_suite

pytestmark = pytest.mark.long

SUITE = """
import functools
from concurrent.futures import ThreadPoolExecutor

DEVICE, GROWN = os.environ["DEVICE"], "GROWN" in os.environ
KEPT = []

def take(healthy, grown=None):
    size = grown if GROWN and grown is not None else healthy
    return torch.empty(size * MiB, dtype=torch.uint8, device=DEVICE)

class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x.clone()
    @staticmethod
    def backward(ctx, gradient): return take(4, 24) is None or gradient

class Net(torch.nn.Module):
    def __init__(self, weights=64):
        super().__init__()
        self.register_buffer("weights", take(weights))
        self.scale = torch.nn.Parameter(torch.empty(8, device=DEVICE))
    def forward(self, rows=1, grown=None): return take(rows, grown).numel()
    def prefill(self): return self(100)
    def decode(self): return take(2, 12)  # a result is the call's too
    def loss(self): return Doubled.apply(self.scale)
    def remember(self): KEPT.append(take(0, 3))
    def lookup(self): return table().numel() + self(8)
    def fall_back(self):
        try:
            return self(1, 100_000)
        except torch.OutOfMemoryError:
            return self(1)

@functools.cache
def table():
    return take(6)

@functools.cache
def corpus():
    raw = take(40)
    return take(20)

def test_call(memprofile):
    net = memprofile.start(Net)
    net.prefill(), net.decode()

def test_backward(memprofile):
    loss = memprofile.start(Net).loss()
    loss.backward(torch.empty_like(loss))

def test_own_peak(memprofile):
    memprofile.start(Net)()
    take(0, 16)

def test_own_global(memprofile):
    with memprofile.watch(Net()) as net:  # which the test made, and the instance counts
        net()
    KEPT.append(take(0, 5))

def test_global_of_a_watch(memprofile):
    with memprofile.watch(Net()) as net:
        net.prefill(), net.remember()

def test_left_after_close(memprofile):
    net = memprofile.start(Net, 400)
    net.prefill()
    if GROWN:
        net.run(lambda _: KEPT.append(take(3)))

def test_made_elsewhere(memprofile):
    cache = {"rows": take(4, 9)}
    memprofile.start(lambda: cache, name="cache")

def test_refusal(memprofile):
    memprofile.start(Net).fall_back()

def test_headroom(memprofile):
    first = memprofile.start(Net, 200, name="first")
    memprofile.start(Net, 400 if GROWN else 100, name="second")
    first.prefill()

@pytest.mark.parametrize("turn", [1, 2])
def test_quiet_first_use(memprofile, turn):
    memprofile.start(Net).lookup()
    corpus()

def test_quiet_threads(memprofile):
    net = memprofile.start(Net)
    with ThreadPoolExecutor(4) as pool:
        # Only the generic device can tell whose these are, while another thread is in a call.
        list(pool.map(lambda _: (take(2 * (DEVICE == "cpu")), net(8)), range(16)))
"""
# What fails, and what its message says.
GROWTH = {
    "test_call": ("peak", "Net", "Net.decode takes 12 MiB, up by 10 MiB"),
    "test_backward": ("peak", "Net", "up by 20 MiB"),
    "test_own_peak": ("peak", "the test", "the test takes 16 MiB"),
    "test_own_global": ("teardown", "the test", "held by test_suite.KEPT"),
    "test_global_of_a_watch": ("teardown", "Net", "held by test_suite.KEPT"),
    "test_left_after_close": ("teardown", "Net", "leaves 3 MiB after it was closed"),
    "test_made_elsewhere": ("peak", "cache", "up by 5 MiB"),
    "test_refusal": ("out_of_memory", "Net", "was refused 97.7 GiB"),
    "test_headroom": ("headroom", "first", "down by 300 MiB"),
}
DEVICES = [
    pytest.param(("virtual:2GiB", "cpu"), id="generic"),
    pytest.param(
        ("virtual:cuda:4GiB", "cuda"),
        id="cuda",
        marks=[
            pytest.mark.slow,
            pytest.mark.skipif(not torch.version.cuda, reason="no CUDA build"),
        ],
    ),
    pytest.param(
        ("virtual:910b3:4GiB", "npu"),
        id="npu",
        marks=[
            pytest.mark.ascend,
            pytest.mark.skipif(not importlib.util.find_spec("torch_npu"), reason="no torch_npu"),
        ],
    ),
]


@pytest.fixture(scope="module", params=DEVICES)
def recorded(request, tmp_path_factory):
    """The project, and a function that gates it."""
    project, (device, kind) = Project(tmp_path_factory.mktemp("project")), request.param
    write_suite(project, SUITE)

    def gate(*args, **env):
        return project.gate(*args, device=device, env={"DEVICE": kind, **env})

    assert gate("--memprofile-update").status == 0
    return project, gate


@pytest.fixture(scope="module")
def grown(recorded):
    return recorded[1]("-k", "not quiet", GROWN="1")


@pytest.mark.parametrize("test", GROWTH)
def test_growth_fails_its_owner(grown, test):
    check, owner, text = GROWTH[test]
    assert (check, owner) in grown.failures(test)
    assert text in grown.verdict(test, check, owner)["message"]
    assert len(grown.failures(test)) == 1 or test in ("test_headroom", "test_left_after_close")


def test_the_unchanged_suite_passes_backwards(recorded):
    project, gate = recorded
    project.write("conftest.py", "def pytest_collection_modifyitems(items): items.reverse()")
    run = gate()
    (project.path / "conftest.py").unlink()
    assert run.status == 0
    assert run.verdict("test_headroom", "headroom", "first")["status"] == "pass"
    assert run.verdict("test_call", "headroom")["status"] == "not_measured"


def test_the_test_has_an_entry_only_where_it_holds_memory(recorded):
    tests = json.loads(recorded[0].baselines()["test_suite.json"])["tests"]
    owning = {test for test, on in tests.items() if any("the test" in own for own in on.values())}
    assert owning - {"test_quiet_threads"} == {"test_quiet_first_use[1]"}


OTHER_PROCESSES = """
import multiprocessing

GROWN, KEPT = "GROWN" in os.environ, []

def serve(pipe):
    weights = block_of((60 if GROWN else 20) * MiB)
    while True:
        pipe.send(pipe.recv())

class Engine:
    def __init__(self, how):
        context = multiprocessing.get_context(how)
        self.pipe, theirs = context.Pipe()
        self.worker = context.Process(target=serve, args=(theirs,))
        self.worker.start()
    def generate(self):
        self.pipe.send("hello")
        return self.pipe.recv()
    def stop(self):
        self.worker.terminate()
        self.worker.join()

@pytest.mark.parametrize("how", ["fork", "spawn"])
def test_child(memprofile, how):
    engine = memprofile.start(Engine, how, fraction=0.02)
    engine.generate(), engine.stop()

class Payload:
    def __reduce__(self):  # runs in the instance's process, but in none of its calls
        return block_of, ((60 if GROWN else 2) * MiB,)

def test_rest_of_its_process(memprofile):
    memprofile.start(list, process="separate").run(lambda _, payload: None, Payload())

def test_more_threads(memprofile, request):
    request.addfinalizer(lambda: torch.set_num_threads(2))
    torch.set_num_threads(8 if GROWN else 2)
    assert memprofile.start(list).run(lambda _: torch.get_num_threads()) == 2

class Decoder(torch.nn.Linear):
    def forward(self):
        KEPT.append(os.urandom(MiB if GROWN else 0))
    def generate(self):
        for _ in range(32):
            self()

def test_many_passes_in_one_call(memprofile):
    memprofile.start(Decoder, 4, 4).generate()

@pytest.fixture(scope="module")
def shared(memprofile_module):
    def build():
        KEPT.append(block_of(3 * MiB if GROWN else 0))
        return block_of((397 if GROWN else 400) * MiB)
    return memprofile_module.start(build)

def test_shared(shared):
    shared.numel()
"""


@pytest.fixture(scope="module")
def elsewhere(module_project):
    write_suite(module_project, OTHER_PROCESSES)
    return module_project.update(), module_project.gate(env={"GROWN": "1"})


@pytest.mark.parametrize(
    ("test", "failures"),
    [
        ("test_child[fork]", {("peak", "Engine's child process"), ("fraction", "Engine")}),
        ("test_child[spawn]", {("peak", "Engine's child process"), ("fraction", "Engine")}),
        ("test_rest_of_its_process", {("peak", "list")}),
        ("test_many_passes_in_one_call", {("request_leak", "Decoder")}),
        ("test_shared", {("teardown", "build")}),
    ],
)
def test_work_that_no_wrapper_sees_is_charged(elsewhere, test, failures):
    healthy, grown = elsewhere
    assert healthy.status == 0
    assert failures <= grown.failures(test)


def test_a_larger_machine_runs_with_the_baselines_threads(elsewhere):
    assert elsewhere[1].outcomes()["test_more_threads"] == "passed"


def test_a_model_that_is_on_no_device_is_an_error(project):
    suite = """
    import multiprocessing, subprocess

    def build(work):
        work()
        return torch.nn.Linear(8, 8, device="meta")

    def in_a_child():
        child = multiprocessing.get_context("fork").Process(target=block_of, args=(2 * MiB,))
        child.start(), child.join()

    def test_it(memprofile):
        memprofile.start(build, lambda: subprocess.run("true"))

    def test_with_a_child_that_is(memprofile):
        memprofile.start(build, in_a_child)
    """
    write_suite(project, suite)
    run = project.update()
    assert "the module is on meta" in run.verdict("test_it", "measurement")["message"]
    assert not run.failures("test_with_a_child_that_is")
