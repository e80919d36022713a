"""Updates in processes of their own, which can be killed, limited or raced.

Run as `python -m tests.baselines.actors NAME FOLDER [ARGUMENT]`. Each prints its result.
"""

import codecs
import itertools
import json
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

from pytest_memprofile._baselines import BaselineStore
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._errors import MemprofileError
from tests.baselines.files import snapshot
from tests.reports.samples import encoder, record

NOBODY = 65534


def suite(weights):
    """Four modules, each larger than the one before."""
    return [
        record(f"test_{module}.py::test_{test}", encoder(weights=weights * MiB))
        for module in range(4)
        for test in range(1 + 5 * module)
    ]


def kill_updates(folder, tries):
    """Prints how many kills left a file that was neither version, and how many cut a write."""
    versions, whole = [suite(8), suite(64)], set()
    for version in versions:
        began = time.monotonic()
        BaselineStore(folder).update(version)
        one_update = time.monotonic() - began
        whole |= snapshot(folder).items()
    names, clock = set(snapshot(folder)), random.Random(0)
    damaged = cut = 0
    for _ in range(int(tries)):
        ready, tell = os.pipe()
        if (child := os.fork()) == 0:
            try:
                for version in itertools.cycle(versions):
                    BaselineStore(folder).update(version)
                    os.write(tell, b".")
            finally:
                os._exit(1)
        os.close(tell)
        assert os.read(ready, 1), "the update after a kill did not finish"
        time.sleep(clock.uniform(0, one_update))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(ready)
        files = snapshot(folder)
        damaged += any((name, files.get(name)) not in whole for name in names)
        cut += files.keys() != names
    print(json.dumps({"damaged": damaged, "cut": cut}))


def race(folder, name):
    print("ready", flush=True)
    sys.stdin.read()
    for test in range(30):
        BaselineStore(folder).update([record(f"test_x.py::test_{name}{test}")])


def with_room_for(folder, size):
    """The kernel refuses to write past this size, as it does on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(size), int(size)))
    _update(folder)


def without_privileges(folder):
    """Root may write anywhere."""
    os.chdir(folder)
    if os.geteuid() == 0:
        codecs.lookup("utf-8-sig")  # Python's own files may be out of reach afterwards
        os.setuid(NOBODY)
    _update(Path())


def _update(folder):
    try:
        print(len(BaselineStore(folder).update(suite(64))), "changed")
    except MemprofileError as error:
        print(error)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
