"""Puts vllm-ascend's past memory bugs back, one at a time, and gates each in a dry run.

The release records the baselines and its own faults, and must pass against them. Exits with 1 if
it does not, or if a bug is missed for no known reason.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec

from benchmarks.replay.bugs import AT_LIMITS, BUGS, Bug
from benchmarks.replay.request_bugs import REQUEST_BUGS
from pytest_memprofile._data.report import Report, TestRecord
from tests.ascend.checkout import check_out
from tests.project import ROOT

RESULTS = ROOT / "reports/replay"
_SECONDS_PER_TEST = 600
SETS = {"past": BUGS, "limits": AT_LIMITS, "requests": REQUEST_BUGS}


def gate(
    name: str, tests: list[str], *flags: str, checkout: Path | None = None
) -> list[TestRecord]:
    report = RESULTS / f"{name}.json"
    report.unlink(missing_ok=True)
    command = [
        *(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short", *flags),
        *(f"{Path(__file__).with_name('test_engines.py')}::{test}" for test in tests),
        *("--memprofile", "--memprofile-dry-run", "--memprofile-device=virtual:a3x2"),
        *(f"--memprofile-baselines={RESULTS / 'baselines'}", f"--memprofile-json={report}"),
    ]
    path = os.pathsep.join(map(str, filter(None, (checkout, os.environ.get("PYTHONPATH")))))
    with (RESULTS / f"{name}.log").open("w") as log:
        subprocess.run(
            command,
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path},
            stdout=log,
            stderr=log,
            timeout=_SECONDS_PER_TEST * len(tests),
        )
    return list(msgspec.json.decode(report.read_bytes(), type=Report).tests)


def judge(bug: Bug, record: TestRecord, written: set[str]) -> tuple[list[str], bool]:
    """The checks that caught it, and whether they named its line or its figure."""
    failures = [verdict for verdict in record.verdicts if verdict.status == "fail"]
    text = "\n".join(verdict.message for verdict in failures)
    is_named = any(f"{line} in " in text for line in written)
    is_named |= bool(bug.figure and bug.figure in text)
    if bug.governs and not is_named:
        file, function = map(re.escape, bug.governs)
        is_named = bool(re.search(rf"{file}:\d+ in (\w+\.)?{function}\b", text))
    return list(dict.fromkeys(verdict.check for verdict in failures)), is_named


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of bugs, or of sets: {', '.join(SETS)}")
    parser.add_argument("--healthy", type=int, default=1, help="how often the twins must pass")
    parser.add_argument("--recorded", action="store_true", help="use the last run's baselines")
    args = parser.parse_args()
    listed = [(name, bug) for name, bugs in SETS.items() for bug in bugs]
    if unknown := set(args.names) - SETS.keys() - {bug.name for _, bug in listed}:
        parser.error(f"there is no bug {min(unknown)}; benchmarks/replay lists them")
    bugs = [bug for name, bug in listed if not args.names or {name, bug.name} & {*args.names}]
    tests = list(dict.fromkeys(bug.test for bug in bugs))
    RESULTS.mkdir(parents=True, exist_ok=True)
    if not args.recorded:
        gate("record", tests, "--memprofile-accept=the release has it")
    passed = set(tests)
    for run in range(args.healthy):
        records = gate(f"healthy-{run + 1}", tests)
        passed &= {r.id.partition("::")[2] for r in records if r.outcome == "passed"}

    caught = named = unexplained = 0
    print("| fix | the bug | healthy twin | with the bug | its line |\n" + "| --- " * 5 + "|")
    for bug in bugs:
        checkout = RESULTS / "checkout"
        written = check_out(checkout, *bug.edits)
        records = gate(bug.name, [bug.test], checkout=checkout)
        shutil.rmtree(checkout)
        checks, is_named = judge(bug, records[0], written) if records else ([], False)
        if bug.test not in passed or not records or not (checks or records[0].body_passed):
            checks, is_named, result = [], False, "did not run; see its log"
        elif checks:
            result = f"caught by {', '.join(f'`{check}`' for check in checks)}"
        else:
            result = f"missed: {bug.limit or 'the cause is not known'}"
        caught, named = caught + bool(checks), named + is_named
        unexplained += not checks and not (bug.limit and result.startswith("missed"))
        twin, line = "passes" if bug.test in passed else "fails", "named" if is_named else ""
        print(f"| {bug.project} {bug.name} | {bug.what} | {twin} | {result} | {line} |", flush=True)
    print(f"\n{caught} of {len(bugs)} caught, {named} by their line or figure. Logs: {RESULTS}")
    return int(bool(unexplained))


if __name__ == "__main__":
    sys.exit(main())
