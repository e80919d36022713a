"""Host memory and growth under real pytest: recorded in one order, and judged in another."""

import pytest

pytestmark = pytest.mark.slow

SUITE = """
import ctypes, functools, os
import pytest, torch

FAULT, MiB = "FAULT" in os.environ, 2**20
REGISTRY, KERNELS = [], set()
malloc = ctypes.CDLL(None).malloc
table = functools.cache(lambda: bytearray(3 * MiB))
decode = functools.lru_cache(256)(lambda number: bytearray(MiB // 8))

class Engine:
    def __init__(self, staged=0, registered=0, small=0):
        self.staging, self.scratch = bytearray(staged), []
        self.small = [bytes(1000) for _ in range(small)]
        REGISTRY.append(bytearray(registered))

    def keep(self, size):
        self.scratch.append(bytearray(size))

    def natively(self, size):
        malloc(size)

    def answer(self, number):
        table(), decode(number)

    def convolve(self, length):
        if length not in KERNELS:
            KERNELS.add(length)
            malloc(MiB // 16)

@pytest.fixture(scope="module")
def shared(memprofile_module):
    return memprofile_module.start(Engine, 2 * MiB)

def test_start_up(memprofile):
    memprofile.start(Engine, (1 + FAULT) * MiB)

def test_global(memprofile):
    memprofile.start(Engine, registered=FAULT * MiB)

def test_small_objects(memprofile):
    memprofile.start(Engine, small=FAULT * 50_000)

def test_requests(shared):
    shared.keep((1 + 4 * FAULT) * MiB)

def test_more_requests(shared):
    shared.keep(MiB)

def test_own_process(memprofile):
    memprofile.start(Engine, process="separate").natively(FAULT * 64 * MiB)

def test_fills_the_kernels_ungated():
    for length in range(32):
        Engine().convolve(length)

@pytest.mark.parametrize("method", ["convolve", "answer"])
@pytest.mark.parametrize("turn", [0, 1])
def test_process_wide(memprofile, method, turn):
    engine = memprofile.start(Engine)
    for number in range(32):
        getattr(engine, method)(number)
"""
REVERSED = "def pytest_collection_modifyitems(items):\n    items.reverse()\n"


@pytest.fixture(scope="module")
def runs(module_project):
    module_project.write("test_it.py", SUITE)
    recorded = module_project.update()
    module_project.write("conftest.py", REVERSED)
    return recorded, module_project.gate(), module_project.gate(env={"FAULT": "1"})


def test_what_is_made_once_for_a_process_passes_in_any_order(runs):
    recorded, healthy, _ = runs
    assert {t["outcome"] for run in (recorded, healthy) for t in run.report["tests"]} == {"passed"}
    for method in ("convolve", "answer"):
        grew = [
            run.verdict(f"test_process_wide[1-{method}]", "request_leak")["measured_bytes"] > 2**15
            for run in (recorded, healthy)
        ]
        assert grew == [False, True]


@pytest.mark.parametrize(
    ("test", "phrases"),
    [
        ("test_start_up", ["after start-up", "held by instance.staging"]),
        ("test_global", ["held by the global test_it.REGISTRY[...]"]),
        ("test_small_objects", ["the heap that the close freed"]),
        ("test_requests", ["after requests", ".scratch[...]"]),
        ("test_own_process", ["after requests", "the process's heap"]),
    ],
)
def test_more_host_memory_fails_and_is_named(runs, test, phrases):
    verdict = runs[2].verdict(test, "host")
    assert verdict["status"] == "fail"
    assert [phrase for phrase in phrases if phrase not in verdict["message"]] == []


def test_another_tests_growth_is_not_blamed(runs):
    outcomes = runs[2].outcomes()
    spared = [name for name in outcomes if name.startswith(("test_more", "test_process_wide"))]
    assert [outcomes[name] for name in spared] == ["passed"] * 5
