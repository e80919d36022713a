"""Times `memprofile compare`, with its base cached, against a plain gated run of the same code."""

import argparse
import os
import subprocess
import sys
import time
import uuid

from benchmarks.pull_request import repository
from benchmarks.speed.rows import HEADING, Row, exit_status, on_against_off
from pytest_memprofile._revisions.environments import Choices, cached_environment
from tests.ascend.checkout import Edit, check_out
from tests.project import ROOT

CLONE = ROOT / "reports/bench-compare"


def main() -> int:
    parser = argparse.ArgumentParser(prog="make bench-compare", description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    pairs = parser.parse_args().pairs
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # as `compare` does for its own runs
    repository.make(CLONE)
    python = cached_environment(CLONE, Choices(), print)
    worker = CLONE / "vllm_ascend" / repository.BUFFER.file
    check_out(CLONE, Edit(repository.BUFFER.file, repository.BUFFER.old, "# A comment.\n{}"))

    def seconds(compared: bool, flag: str = "--memprofile") -> float:
        with worker.open("a") as file:  # a new change, which every test loads
            file.write(f"# {uuid.uuid4()}\n")
        gated = [python, "-m", "pytest", "-q", flag, f"--memprofile-baselines={CLONE}/.git/stored"]
        began = time.monotonic()
        if compared:
            status = repository.compare(CLONE, "--quiet")
        else:
            command, env = [*gated, *repository.TESTS], os.environ | {"PYTHONPATH": str(CLONE)}
            status = subprocess.run(command, cwd=CLONE, env=env, stdout=2, timeout=3600).returncode
        if status:
            sys.exit(f"a run ended with status {status}, so its time means nothing")
        return time.monotonic() - began

    seconds(True), seconds(False, "--memprofile-accept=the release has it")  # to fill the caches
    ratios = on_against_off(seconds, pairs=pairs)
    row = Row("`compare` of three engines, against a gated run", ratios, at_most=1.2)
    print(HEADING, row, sep="\n")
    return exit_status([row])


if __name__ == "__main__":
    sys.exit(main())
