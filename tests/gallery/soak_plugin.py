"""The soak inside pytest: repeats the tests, runs the neighbour and counts the alarms."""

import os
import subprocess
import sys

import pytest

from pytest_memprofile._session.fixture import Memprofile

NEIGHBOUR = """
import random, sys, torch
from pytest_memprofile._devices.spec import spec_from_environment
from pytest_memprofile._backends import open_meter
open_meter(spec_from_environment()).open_account().enter()
for line in sys.stdin:
    held = torch.empty(random.randrange(64 << 20), dtype=torch.uint8)
    print(flush=True)
"""


@pytest.fixture(scope="session", autouse=True)
def neighbour():
    """Another process, which takes a different amount of the device after every start-up."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as process:
        start = Memprofile._start

        def start_then_allocate(*args):
            instance = start(*args)
            process.stdin.write(b"\n")
            assert process.stdout.readline()
            return instance

        Memprofile._start = start_then_allocate
        yield


def pytest_collection_modifyitems(items):
    items[:] = items * int(os.environ["RUNS"])


SEEN = []


def pytest_runtest_logreport(report):
    if report.when == "call" or report.failed:
        verdicts = getattr(report, "memprofile", {}).get("verdicts", ())
        alarms = [v["message"] for v in verdicts if v["status"] in ("fail", "warn", "error")]
        SEEN.append(report.failed or bool(alarms) or not verdicts)
        if SEEN[-1]:
            print("\nALARM", report.nodeid, *alarms)


def pytest_terminal_summary():
    print("SOAK", len(SEEN), sum(SEEN))
