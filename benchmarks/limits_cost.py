"""What the workload adds to each of the kinds' tests, in time and in resident memory.

Each ratio is of one run: the test's time, over the same less the workload's. It resumes.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from xml.etree import ElementTree

import msgspec
import psutil

from pytest_memprofile._data.report import Report
from pytest_memprofile._data.sizes import GiB
from pytest_memprofile._data.steps import gaps_in
from tests.project import ROOT

RESULTS = ROOT / "reports/bench-limits"
_MOST_RATIO, _MOST_RESIDENT = 1.5, 3 * GiB


@dataclass(frozen=True)
class Cost:
    ratio: float
    resident_bytes: int  # of its largest rank
    gaps: dict[str, str]


def measure(flags: list[str]) -> None:
    report, times = RESULTS / "report.json", RESULTS / "times.xml"
    done = [
        f"--deselect=tests/ascend/kinds/test_kinds.py::{f.stem}" for f in RESULTS.glob("test_*")
    ]
    command = [
        *(sys.executable, "-m", "pytest", "-m", "ascend", "tests/ascend/kinds", *done),
        *(
            "--memprofile-dry-run",
            "--memprofile-device=virtual:910b3x4",
            "--memprofile-report-only",
        ),
        *(f"--memprofile-json={report}", f"--junitxml={times}", *flags),
    ]
    resident: dict[int, int] = {}
    with subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                for process in psutil.Process(run.pid).children(recursive=True):
                    now = process.memory_info().rss
                    resident[process.pid] = max(resident.get(process.pid, 0), now)
            time.sleep(0.2)
    cases = ElementTree.parse(times).iter("testcase")
    seconds = {case.get("name"): float(case.get("time", 0)) for case in cases}
    for record in msgspec.json.decode(report.read_bytes(), type=Report).tests:
        name, workloads = record.id.partition("::")[2], [p.workload for p in record.instances]
        if record.body_passed and all(workloads):
            own = {(w.seconds, w.state) for w in workloads if w}  # ranks share one
            spent = sum(each for each, state in own if state == "run")
            cost = Cost(
                seconds[name] / (seconds[name] - spent),
                max(resident.get(profile.pid, 0) for profile in record.instances),
                {what: why for w in workloads if w for what, why in gaps_in(w).items()},
            )
            (RESULTS / f"{name}.json").write_bytes(msgspec.json.encode(cost))


def main() -> int:
    parser = argparse.ArgumentParser(prog="make bench-limits", description=__doc__)
    RESULTS.mkdir(parents=True, exist_ok=True)
    measure(parser.parse_known_args()[1])  # which are pytest's
    files = sorted(RESULTS.glob("test_*"))
    costs = {file.stem: msgspec.json.decode(file.read_bytes(), type=Cost) for file in files}
    print("| test | time | resident | not exercised |\n" + "| --- " * 4 + "|")
    for name, cost in costs.items():
        gaps = "; ".join(f"{what}: {why}" for what, why in cost.gaps.items())
        print(f"| {name} | {cost.ratio:.2f}× | {cost.resident_bytes / GiB:.2f} GiB | {gaps} |")
    ratio = statistics.median(cost.ratio for cost in costs.values())
    resident = max(cost.resident_bytes for cost in costs.values())
    print(f"\nMedian {ratio:.2f}× (target {_MOST_RATIO}×); at most {resident / GiB:.2f} GiB a rank")
    return int(ratio > _MOST_RATIO or resident > _MOST_RESIDENT)


if __name__ == "__main__":
    sys.exit(main())
