"""An engine that is killed, hangs or runs out of memory, wherever it lives."""

import psutil
import pytest

from pytest_memprofile._engines.vllm.releases import PHASE_METHODS
from tests.engines.suites import write_suite
from tests.project import Project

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


CRASHING_WORKER = """
import os, resource, signal
from pytest_memprofile._engines.vllm.generic.worker import VirtualWorker

def strike(fault):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if fault == "raise":
        raise ValueError("a bad step")
    os.kill(os.getpid(), getattr(signal, fault))

class Worker(VirtualWorker):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        method, fault = os.environ["CRASH"].split()
        if self.rank == self.parallel_config.world_size - 1:
            setattr(self, method, lambda *_, **__: strike(fault))
"""
CRASHING_SUITE = """
import json, socket, urllib.request
import psutil

CRASHING = dict(SMALL, worker_cls="crashing.Worker", enable_sleep_mode=True)

def use(llm):
    ask(llm)
    llm.sleep(level=1)
    llm.wake_up()
    llm.collective_rpc("check_health")

@pytest.mark.parametrize("crash", [
    "init_device SIGSEGV", "execute_model SIGKILL", "execute_model raise", "wake_up SIGABRT"
])
def test_observed(qwen3, monkeypatch, crash):
    monkeypatch.setenv("CRASH", crash)
    use(LLM(qwen3, **CRASHING))

def test_caught(qwen3, monkeypatch):
    monkeypatch.setenv("CRASH", "check_health SIGSEGV")
    with pytest.raises(Exception):
        use(LLM(qwen3, **CRASHING))

def test_second_rank(memprofile, qwen3):
    env = {"CRASH": "wake_up SIGABRT"}
    use(memprofile.vllm(qwen3, tensor_parallel_size=2, env=env, **CRASHING))

def test_separate(memprofile, qwen3):
    use(memprofile.vllm(qwen3, process="separate", env={"CRASH": "sleep SIGSEGV"}, **CRASHING))

def test_server(qwen3):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--{name.replace('_', '-')}={v}" for name, v in CRASHING.items() if v is not True]
    flags += ["--host=127.0.0.1", f"--port={port}", "--enable-sleep-mode"]
    command = [os.path.join(os.path.dirname(sys.executable), "vllm"), "serve", qwen3, *flags]
    env = {**os.environ, "CRASH": "sleep SIGABRT", "VLLM_SERVER_DEV_MODE": "1"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, env=env) as server:
        try:
            while server.poll() is None:
                try:
                    direct.open(f"http://127.0.0.1:{port}/health")
                    break
                except urllib.error.URLError:
                    time.sleep(1)
            direct.open(f"http://127.0.0.1:{port}/sleep", b"")
        finally:
            server.terminate()

def test_ended_by_the_test(qwen3):
    llm = LLM(qwen3, **SMALL)
    ask(llm)
    (core,) = llm.llm_engine.engine_core.resources.engine_manager.processes
    psutil.Process(core.pid).kill()
    with pytest.raises(Exception, match="EngineCore"):
        llm.collective_rpc("check_health")

def test_no_room_to_wake(memprofile, qwen3):
    llm = memprofile.vllm(qwen3, enable_sleep_mode=True, **SMALL)
    llm.sleep(level=1)
    memprofile.start(lambda: torch.empty(3 << 29, dtype=torch.uint8), name="trainer")
    llm.wake_up()

def test_healthy(qwen3):
    use(LLM(qwen3, enable_sleep_mode=True, **SMALL))
"""
CRASHES = {
    "test_observed[init_device SIGSEGV]": "killed by SIGSEGV in init_device (phase: init)",
    "test_observed[execute_model SIGKILL]": "killed by SIGKILL in execute_model (phase: requests)",
    "test_observed[execute_model raise]": "raised ValueError: a bad step (phase: requests)",
    "test_observed[wake_up SIGABRT]": "killed by SIGABRT in wake_up (phase: sleep)",
    "test_caught": "killed by SIGSEGV in check_health",
    "test_second_rank": "killed by SIGABRT in wake_up (phase: sleep)",
    "test_separate": "killed by SIGSEGV in sleep (phase: sleep)",
    "test_server": "killed by SIGABRT in sleep (phase: sleep)",
}


@pytest.fixture(scope="module")
def crashes(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.write("crashing.py", CRASHING_WORKER)
    write_suite(project, CRASHING_SUITE)
    options = "--tb=short", "--show-capture=no", "--durations=0", "--memprofile-no-limits"
    return project.check(*options, device="virtual:2GiBx2", env={"COLUMNS": "400"})


@pytest.mark.parametrize(("test", "said"), CRASHES.items())
def test_a_dead_worker_fails_its_test_with_the_cause_and_the_phase(crashes, test, said):
    assert crashes.outcomes()[test] == "failed"
    (verdict,) = (v for v in crashes.test(test)["verdicts"] if v["check"] == "worker")
    headline = verdict["message"].partition("\n")[0]
    assert headline.endswith(said)
    assert headline in crashes.output


@pytest.mark.parametrize("test", ["test_ended_by_the_test", "test_healthy"])
def test_an_engine_that_the_test_ends_is_no_crash(crashes, test):
    assert crashes.outcomes()[test] == "passed"
    assert crashes.failures(test) == set()


def test_a_wake_up_that_does_not_fit_names_who_held_the_device(crashes):
    (refusal,) = crashes.instance("test_no_room_to_wake", "small-qwen3")["refusals"]
    assert refusal["size_bytes"] > refusal["free_bytes"] > 0
    verdict = crashes.verdict("test_no_room_to_wake", "out_of_memory", "small-qwen3")
    assert verdict["status"] == "fail"
    assert "trainer" in verdict["message"]
