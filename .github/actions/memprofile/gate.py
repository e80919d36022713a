"""The action's gate: `python gate.py REPORT.json`, with its inputs in the environment."""

import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from pytest_memprofile._cli import main as memprofile
from pytest_memprofile._reports import read_report, write_report


def given(name):
    return os.environ[f"MEMPROFILE_ACTION_{name}"]


def against_baselines(path, arguments):
    options = ["--memprofile", f"--memprofile-json={path}"]
    options += ["-o", "memprofile_require_measurement=true"]
    if given("REPORT_ONLY") == "true":
        options.append("--memprofile-report-only")
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *options, *arguments])


def against_base(path, arguments):
    status = memprofile(["compare", given("BASE"), f"--json={path}", *where(), "--", *arguments])
    if given("REPORT_ONLY") == "true" and status in (1, 2) and Path(path).exists():
        report = read_report(path)
        # A test may be removed on purpose, but a run that compared nothing has not passed.
        if not any(each.blocks and not each.test for each in report.uncompared):
            write_report(replace(report, report_only=True), "json", path)
            print("report-only is set, so this does not fail the job.")
            return 0
    return status


def where():
    """The options that choose the environment. One that `compare` builds cannot drive a card."""
    options = [f"--with={package}" for package in given("PACKAGES").split()]
    if given("PYTHON") or not given("DEVICE").startswith("virtual"):
        options.append(f"--python={sys.executable}")
    return options


if __name__ == "__main__":
    gate = against_base if given("BASE") else against_baselines
    device = f"--memprofile-device={given('DEVICE')}"
    sys.exit(gate(sys.argv[1], [device, *shlex.split(given("TESTS"))]))
