"""A separate engine that is killed, hangs or runs out of memory, in each of its phases."""

import psutil
import pytest

from pytest_memprofile._engines.vllm.releases import PHASE_METHODS
from tests.engines.suites import write_suite

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

METHODS = {**PHASE_METHODS, "execute_model": None, "shutdown": None}
FAULTS = {"killed": "killed by SIGKILL", "hung": "gave no answer", "full": "OutOfMemoryError"}
WORKER = """
import json, os, signal, time, torch
from pytest_memprofile._engines.vllm.generic.worker import VirtualWorker

def strike(fault):
    with open("pids", "a") as pids:
        print(os.getpid(), file=pids)
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3600) if fault == "hung" else torch.empty(2**32)

class Worker(VirtualWorker):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        method, fault = json.load(open("fault.json"))
        setattr(self, method, lambda *_, **__: strike(fault))
"""
SUITE = f"""
import json

@pytest.mark.parametrize("fault", {list(FAULTS)})
@pytest.mark.parametrize("method", {list(METHODS)})
def test_it(memprofile, qwen3, method, fault):
    json.dump([method, fault], open("fault.json", "w"))
    patience = 20 if fault == "hung" else None
    settings = dict(SMALL, process="separate", timeout=patience, worker_cls="dying.Worker")
    ask(memprofile.vllm(qwen3, **settings))

def test_the_device_is_free_again(memprofile, qwen3):
    ask(memprofile.vllm(qwen3, process="separate", **{{**SMALL, "gpu_memory_utilization": 1.0}}))
"""


@pytest.fixture(scope="module")
def run(module_project):
    module_project.write("dying.py", WORKER)
    write_suite(module_project, SUITE)
    return module_project.update("-rA", "--tb=line", "--show-capture=no", env={"COLUMNS": "400"})


@pytest.mark.parametrize(("fault", "said"), FAULTS.items())
@pytest.mark.parametrize(("method", "phase"), METHODS.items())
def test_the_failure_names_the_cause(run, method, phase, fault, said):
    start = f"FAILED test_engine.py::test_it[{method}-{fault}]"
    (line,) = (line for line in run.output.splitlines() if line.startswith(start))
    assert said in line
    if phase not in (None, "init") and fault != "full":
        assert "phase: " in line


def test_nothing_is_left_behind_or_recorded(run, module_project):
    assert run.passed("test_the_device_is_free_again")
    pids = (module_project.path / "pids").read_text().split()
    assert len(set(pids)) == len(METHODS) * len(FAULTS)
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)
    assert b"test_it" not in module_project.baselines()["test_engine.json"]
