"""A worker's death fails its test, and pytest's own leaves the earlier tests' reports."""

import json
import signal

import pytest

WORKER = """
import faulthandler, os, resource, signal, time
import pytest
from pytest_memprofile._processes import deaths

def worker(doing, end=lambda: time.sleep(60)):
    ready, say_ready = os.pipe()
    if not (pid := os.fork()):
        try:
            os.setsid()
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            deaths.watch_this_process()
            deaths.note_doing(os.getpid(), "in a call with a longer name")
            deaths.note_doing(os.getpid(), doing)
            os.write(say_ready, b".")
            end()
        finally:
            os._exit(3)
    os.read(ready, 1)
    return pid

def collect(pid): return os.waitpid(pid, 0)[1]
def await_end(pid): os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
def kill_itself(): os.kill(os.getpid(), signal.SIGKILL)

def test_abort(): collect(worker("in wake_up", os.abort))
"""
SUITE = """
def test_abort_when_idle(): collect(worker("", os.abort))
def test_killed_at_work(): collect(worker("in a step", kill_itself))
def test_killed_when_idle(): collect(worker("", kill_itself))
def test_expected_exit(): collect(worker("in load_model", int))
def test_exit(): assert collect(worker("in load_model", int)) == 0
def test_not_collected(): await_end(worker("in a step", os.abort))

def test_after_shutdown():
    collect(worker("", lambda: (deaths.stop_watching_this_process(), os.abort())))

def test_signalled_too_late():
    await_end(pid := worker("in a step", os.abort))
    os.kill(pid, signal.SIGTERM)
    collect(pid)

@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ended(send):
    send(pid := worker("in a step"), signal.SIGKILL)
    collect(pid)

def test_ended_and_missed():
    test_ended(os.kill)
    raise ConnectionError

@pytest.fixture
def dies_in_teardown():
    yield
    collect(worker("in shutdown", os.abort))

def test_teardown(dies_in_teardown): pass
def test_next(): pass
"""
SAID = {
    "test_abort": "was killed by SIGABRT in wake_up\n",
    "test_abort_when_idle": "was killed by SIGABRT between calls\n",
    "test_killed_at_work": "was killed by SIGKILL in a step\n",
    "test_exit": "exited with status 3 in load_model\n",
    "test_not_collected": "was killed by SIGABRT in a step\n",
    "test_signalled_too_late": "was killed by SIGABRT in a step\n",
    "test_ended_and_missed": "another process of the test had signalled it to end",
}


@pytest.fixture(scope="module")
def run(module_project):
    module_project.write("test_suite.py", WORKER + SUITE)
    return module_project.gate("-rA")


@pytest.mark.parametrize(("test", "said"), SAID.items())
def test_the_failure_says_how_the_worker_died(run, test, said):
    assert run.outcomes()[test] == "failed"
    assert said in run.verdict(test, "worker")["message"]


@pytest.mark.parametrize(
    "name", ["killed_when_idle", "expected_exit", "after_shutdown", "ended", "next"]
)
def test_an_end_that_a_passing_test_may_have_meant_is_no_failure(run, name):
    assert run.passed(f"test_{name}")


def test_a_death_in_a_teardown_is_that_tests(run):
    assert "SIGABRT in shutdown" in run.verdict("test_teardown", "worker")["message"]
    assert "FAILED in the teardown of test_suite.py::test_teardown" in run.output


def test_the_reports_outlive_a_crash_of_pytest(project):
    project.write("test_suite.py", f"{WORKER}\ndef test_crash(): kill_itself()")
    run = project.check("--memprofile-markdown=pages/")
    assert run.status == -signal.SIGKILL
    assert run.outcomes() == {"test_abort": "failed"}
    assert "only the tests before test_suite.py::test_crash" in json.dumps(run.report["problems"])
    (page,) = (project.path / "pages").iterdir()
    assert "pytest did not finish" in page.read_text()
