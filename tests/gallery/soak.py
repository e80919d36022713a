"""The healthy twins many times over, beside a busy core and a neighbour that keeps allocating."""

import contextlib
import io
import subprocess
import sys

from tests.gallery import scoring
from tests.gallery.exhibit import DEVICE

RUNS = {"torch": 200, "vllm": 10}


def main(project, rooms):
    failed = False
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as load:
        try:
            for room in rooms:
                tests, alarms, output = _soak(project, room)
                print(f"{room}: {RUNS[room]} runs, {tests} tests, {alarms} alarms", flush=True)
                if alarms or tests != RUNS[room] * len(scoring.names_in(room)):
                    print(output)
                    failed = True
        finally:
            load.kill()
    return int(failed)


def _soak(project, room):
    with contextlib.redirect_stdout(io.StringIO()):
        scoring.hang(project, room)
        runs = {"RUNS": str(RUNS[room])}
        output = project.gate(
            f"test_{room}.py",
            "-q",
            "-p",
            "tests.gallery.soak_plugin",
            device=DEVICE,
            env=runs,
            timeout=None,
        ).output
    tests, alarms = output.rpartition("SOAK")[2].split()[:2]
    return int(tests), int(alarms), output
