import os
import subprocess
import sys
from pathlib import Path

from tests.reports.parsing import workflow_commands
from tests.reports.samples import regression


def test_prints_the_summary_with_its_evidence(command, save):
    result = command("report", save("r.json", regression()))
    assert result.status == 0
    assert "a reference is held by Encoder.cache" in result.out
    assert "\x1b" not in result.out


def test_writes_every_kind_at_once(command, save):
    options = ["--html", "r.html", "--markdown", "r.md", "--annotations", "--root-prefix", "sub"]
    result = command("report", save("r.json", regression()), "-q", *options)

    assert workflow_commands(result.out) == result.out.splitlines()
    assert result.out.startswith("::error file=sub/tests/test_x.py,line=7,")
    assert Path("r.html").read_text("utf-8").startswith("<!doctype html>")
    assert Path("r.md").read_text("utf-8").startswith("## ❌")


def test_stdout_takes_one_output_and_nothing_else(command, save):
    saved = save("r.json", regression())
    assert command("report", saved, "--markdown", "-").out.startswith("## ❌")
    assert command("report", saved, "--markdown", "-", "--annotations").status == 2


def test_needs_no_torch_and_no_utf8_locale(tmp_path, save):
    arguments = ["-X", "importtime", "-m", "pytest_memprofile._cli", "report"]
    result = subprocess.run(
        [sys.executable, *arguments, save("r.json", regression(name="视觉"))],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "msgspec" in imported
    assert not imported & {"torch", "vllm"}
    assert "Memory gate failed" in result.stdout
