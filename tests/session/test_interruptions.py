"""However pytest ends, no process is left and the baselines are whole."""

import signal
import subprocess
import time

import psutil
import pytest

from tests.session.suites import write_suite

SUITE = """
def stubborn():
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    open("ready", "w").close()
    sum(range(10**15))  # holds the GIL, so nothing inside this process can end it

def test_it(memprofile):
    memprofile.start(stubborn, process="separate")
"""
BASELINE = '{"format": 1, "tests": {}}'


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_pytest(project, ending):
    write_suite(project, SUITE)
    baseline = project.write("baselines/test_suite.json", BASELINE)
    with subprocess.Popen(
        project.command("--update-baselines", "--memprofile-device=virtual:1GiB"),
        cwd=project.path,
        env=project.environment(),
        # A shell ignores SIGINT for what it runs in the background.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        try:
            wait_for((project.path / "ready").exists)
            family = psutil.Process(run.pid).children(recursive=True)
            run.send_signal(ending)
            assert run.wait(120) != 0
        finally:
            run.kill()
    assert len(family) == 4  # the launcher, the supervisor, the instance and its child
    wait_for(lambda: all(map(is_gone, family)))
    assert baseline.read_text() == BASELINE
