"""A user's project in a folder, in which the tests run real pytest."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent


@dataclass
class Run:
    status: int
    output: str
    report: dict | None

    def test(self, name):
        matches = [test for test in self.report["tests"] if test["id"].endswith(f"::{name}")]
        assert len(matches) == 1, f"no single record of {name}:\n{self.output}"
        return matches[0]

    def instance(self, test, name=None, rank=0):
        instances = self.test(test)["instances"]
        return next(i for i in instances if name in (None, i["name"]) and i["rank"] == rank)

    def verdict(self, test, check, instance=None):
        verdicts = self.test(test)["verdicts"]
        return next(
            v for v in verdicts if v["check"] == check and instance in (None, v["instance"])
        )

    def failures(self, test):
        """The (check, instance) pairs that failed the test."""
        verdicts = self.test(test)["verdicts"]
        return {(v["check"], v["instance"]) for v in verdicts if v["status"] in ("fail", "error")}

    def passed(self, name):
        """Whether every case of a test passed, in a run with -rA. It need not be measured."""
        line = rf"^(PASSED|FAILED|ERROR) \S+::{name}(?:\[| |$)"
        return set(re.findall(line, self.output, re.MULTILINE)) == {"PASSED"}

    def outcomes(self):
        return {test["id"].partition("::")[2]: test["outcome"] for test in self.report["tests"]}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def names_of_tests(source):
    return re.findall(r"^def (test_\w+)", source, re.MULTILINE)


class Project:
    def __init__(self, path):
        self.path = path
        if not (path / "pytest.ini").exists():
            self.write("pytest.ini", "[pytest]\n")

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text), encoding="utf-8")
        return file

    def copy_examples(self):
        """With their committed baselines."""
        for folder in ("examples", "baselines"):
            shutil.copytree(ROOT / folder, self.path / folder, dirs_exist_ok=True)

    def command(self, *args):
        return [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *map(str, args)]

    def environment(self, env=None):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        return {**inherited, "PYTHONPATH": path, "COLUMNS": "120", **(env or {})}

    def pytest(self, *args, env=None, timeout=900):
        """Run pytest with exactly these arguments."""
        report = self.path / "report.json"
        report.unlink(missing_ok=True)
        done = subprocess.run(
            self.command(*args),
            cwd=self.path,
            env=self.environment(env),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        print(done.stdout)  # shown if the test fails
        saved = json.loads(report.read_text(encoding="utf-8")) if report.exists() else None
        return Run(done.returncode, done.stdout, saved)

    def gate(self, *args, device="virtual:2GiB", **options):
        flags = ("--memprofile", f"--memprofile-device={device}", "--memprofile-json=report.json")
        return self.pytest(*flags, *args, **options)

    def update(self, *args, **options):
        return self.gate("--memprofile-update", *args, **options)

    def check(self, *args, **options):
        """Gate with only the checks that need no baseline."""
        return self.gate("-o", "memprofile_missing_baseline=warn", *args, **options)

    def baselines(self):
        folder = self.path / "baselines"
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        return {str(file.relative_to(folder)): file.read_bytes() for file in files}
