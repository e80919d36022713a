"""Files written by the release with format 2. Later ones must open them, so never change them."""

import json
import shutil

import msgspec

from pytest_memprofile._reports import read_report
from tests.project import ROOT

BASELINE, REPORT = ROOT / "tests/baselines/format_2.json", ROOT / "tests/reports/format_2.json"
SUITE = """
    import torch

    def build():
        return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(3)))

    def test_it(memprofile):
        memprofile.start(build, fraction=0.6)
"""


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_report_opens_whole():
    assert holds(msgspec.to_builtins(read_report(REPORT)), json.loads(REPORT.read_bytes()))


def test_the_same_test_passes_against_its_baseline_and_its_report(project, command):
    project.write("test_it.py", SUITE)
    shutil.copy(BASELINE, project.write("baselines/test_it.json", ""))
    assert project.gate().status == 0
    assert command("diff", str(REPORT), str(project.path / "report.json")).status == 0

    project.write("test_it.py", SUITE.replace("range(3)", "range(4)"))
    assert project.gate().failures("test_it") == {("peak", "build")}
    assert command("diff", str(REPORT), str(project.path / "report.json")).status == 1
