"""An engine's last work comes before the signal that ends it, and before no other."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from pytest_memprofile._data.messages import PROBE_VARIABLE

ENGINE = """
import sys, time
from pytest_memprofile._processes import last_work

class Work:
    def is_ready(self):
        return sys.argv[1] == "ready"
    def do(self, all_ready):
        time.sleep(0.1)  # a sender that did not wait would have killed it by now
        print(all_ready, flush=True)

last_work.offer(Work(), sys.argv[2], int(sys.argv[3]))
print("offered", flush=True)
time.sleep(60)
"""
SENDER = """
import os, signal, sys, psutil
from pytest_memprofile._processes import last_work
last_work.precede_signals()
pid = int(sys.argv[1])
"""


@pytest.fixture
def run(tmp_path):
    env, started = {**os.environ, PROBE_VARIABLE: str(tmp_path / "probes")}, []

    def run(statement, *engines, under_a_shell=False):
        """What each engine said, once the statement has run with the first one's `pid`."""
        for arguments in engines:
            shell = ["sh", "-c", '"$@"; :', "sh"] if under_a_shell else []
            command = [*shell, sys.executable, "-c", ENGINE, *arguments]
            options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
            started.append(subprocess.Popen(command, env=env, **options))
            assert started[-1].stdout.readline() == "offered\n"
        sender = [sys.executable, "-c", SENDER + statement, str(started[0].pid)]
        subprocess.run(sender, env=env, check=True, timeout=30)
        end()
        return [process.communicate()[0].strip() for process in started]

    def end():
        for process in started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    yield run
    end()


@pytest.mark.parametrize(
    "statement",
    [
        "os.kill(pid, signal.SIGKILL)",
        "os.killpg(pid, signal.SIGTERM)",
        "psutil.Process(pid).kill()",
    ],
)
def test_it_comes_before_a_signal_to_the_engines_parent_and_spares_other_engines(run, statement):
    engines = ("ready", "a", "1"), ("ready", "b", "1")
    assert run(statement, *engines, under_a_shell=True) == ["True", ""]


def test_a_signal_that_ends_nothing_brings_none(run):
    assert run("os.kill(pid, 0); os.kill(pid, signal.SIGCONT)", ("ready", "a", "1")) == [""]


@pytest.mark.parametrize(
    ("other", "size", "said"),
    [("ready", "2", "True"), ("busy", "2", "False"), ("ready", "3", "False")],
)
def test_replicas_work_together_or_not_at_all(run, other, size, said):
    engines = ("ready", "a", size), (other, "a", size)
    assert run("os.kill(pid, signal.SIGTERM)", *engines) == [said, said]


def test_senders_that_ask_at_once_all_wait_for_the_work(run):
    statement = "for _ in range(3): os.fork()\nlast_work.do_everywhere(); os.kill(pid, 9)"
    assert run(statement, ("ready", "a", "2"), ("ready", "a", "2")) == ["True", "True"]


def test_the_offer_of_a_dead_engine_does_not_stop_a_later_group(run, tmp_path):
    (tmp_path / "last-work.4194000.a.2").touch()
    engines = ("ready", "a", "2"), ("ready", "a", "2")
    assert run("os.kill(pid, signal.SIGTERM)", *engines) == ["True", "True"]
