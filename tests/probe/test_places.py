"""A failure names the line that costs memory, in a model with 800 MiB of weights."""

import importlib.util
import json
import re
import subprocess
import sys

import pytest
import torch

from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._meters.sites import Frame, Site, site_among
from pytest_memprofile._probe.place_names import package_path, place_of
from pytest_memprofile._reports import read_report
from pytest_memprofile._reports.annotations import annotations
from tests.project import Project

pytestmark = pytest.mark.long

# Each tensor of 1024 × 2048 halves is 4 MiB. The weights are never read, so they cost no time.
MODEL = """\
import torch

SHAPE = (1024, 2048)


def make_table(device):
    return torch.empty(SHAPE, dtype=torch.half, device=device)


class Model(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        weights = (torch.empty(100 * 2**20, dtype=torch.half, device=device) for _ in range(4))
        self.weights = torch.nn.ParameterList(weights)
        self.scale = torch.empty(SHAPE, dtype=torch.half, device=device)
        self.table = make_table(device)

    def gate(self, x):
        rows = x[:512]
        total = rows + rows
        return total[:1].clone()

    def forward(self, x):
        mask = x + 1
        first = mask[:1].clone()
        del mask
        hidden = x * 2
        gated = self.gate(hidden)
        return first + gated
"""
TESTS = """
import pytest, torch
from importlib import import_module

@pytest.mark.parametrize("case", {cases})
def test_it(memprofile, case):
    device = "{device}"
    model = memprofile.start(import_module(f"models.{{case}}").Model, device, name="model")
    x = torch.empty(1024, 2048, dtype=torch.half, device=device)
    with torch.inference_mode():
        model(x)
"""
TABLE = "        self.table = make_table(device)\n"
RETURN = "        return first + gated\n"
# What is replaced, by what, the text of the line to blame, and how it changed.
FAULTS = {
    "buffer": (
        TABLE,
        f"{TABLE}        self.scratch = torch.empty(1024, 1024, device=device)\n",
        "self.scratch",
        "new",
    ),
    "by_helper": (TABLE, f"{TABLE}        self.more = make_table(device)\n", "self.more", "new"),
    "copy": (
        "        total = rows + rows\n",
        "        wide = rows.float()\n        total = rows + rows\n",
        "wide =",
        "new",
    ),
    "dtype": (
        "scale = torch.empty(SHAPE, dtype=torch.half",
        "scale = torch.empty(SHAPE, dtype=torch.float",
        "self.scale",
        "grown",
    ),
    # Made after the peak, which it does not raise.
    "lazy": (
        RETURN,
        f"        del hidden\n        self.cache = torch.empty_like(x)\n{RETURN}",
        "self.cache",
        "new",
    ),
    "longer": ("        del mask\n", "", "mask = x", "alive for longer"),
}
HELPER = MODEL[MODEL.index("def make_table") : MODEL.index("class Model")]
HARMLESS = {
    "comments": "# A comment.\n\n"
    + MODEL.replace("        hidden =", "        # Why.\n        hidden ="),
    "moved": f"{MODEL.replace(HELPER, '')}\n\n{HELPER}",
    "renamed": MODEL.replace("make_table", "table_on").replace("gate(", "apply_gate("),
}
CHANGED = {
    **{case: MODEL.replace(old, new) for case, (old, new, _, _) in FAULTS.items()},
    **HARMLESS,
    "renamed_too": HARMLESS["renamed"].replace(*FAULTS["copy"][:2]),
    "gain": MODEL.replace(TABLE, ""),
}
needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="torch is not a CUDA build")
needs_npu = pytest.mark.skipif(not importlib.util.find_spec("torch_npu"), reason="no torch_npu")
DEVICES = [
    ("cpu", "virtual:2GiB"),
    pytest.param(("cuda", "virtual:cuda"), marks=needs_cuda_build),
    pytest.param(("npu", "virtual:910b3"), marks=[pytest.mark.ascend, needs_npu]),
]


def checkout(folder, sources, device):
    project = Project(folder)
    (folder / ".git").mkdir()
    project.write("models/__init__.py", "")
    project.write("test_it.py", TESTS.format(cases=list(sources), device=device))
    for case, source in sources.items():
        project.write(f"models/{case}.py", source)
    return project


@pytest.fixture(scope="module", params=DEVICES, ids=lambda pair: pair[0])
def runs(request, tmp_path_factory):
    """The base branch recorded in one folder, and the changes gated in another."""
    kind, device = request.param
    base = checkout(tmp_path_factory.mktemp("base"), dict.fromkeys(CHANGED, MODEL), kind)
    assert base.update(device=device).status == 0
    head = checkout(tmp_path_factory.mktemp("head"), CHANGED, kind)
    head.write("baselines/test_it.json", base.baselines()["test_it.json"].decode())
    return base, head, head.gate(device=device)


def memprofile(project, *args):
    command = [sys.executable, "-m", "pytest_memprofile._cli", *map(str, args)]
    options = {"cwd": project.path, "env": project.environment(), "text": True}
    return subprocess.run(command, capture_output=True, **options).stdout


def line_with(case, text):
    return next(n for n, line in enumerate(CHANGED[case].splitlines(), 1) if text in line)


@pytest.mark.parametrize("case", FAULTS)
def test_a_change_of_4_mib_fails_with_its_own_line_first(runs, case):
    run, (_, _, text, kind) = runs[2], FAULTS[case]
    assert run.failures(f"test_it[{case}]") == {("peak", "model")}
    verdict = run.verdict(f"test_it[{case}]", "peak")
    first = verdict["message"].splitlines()[1]
    assert re.match(rf"  \+4 MiB +{kind} +models/{case}.py:{line_with(case, text)} in Model", first)
    rise = verdict["measured_bytes"] - (verdict["allowed_bytes"] - MiB)
    assert sum(change["change_bytes"] for change in verdict["changes"]) == rise


def test_what_stays_is_shown_with_its_shape_and_its_holder(runs):
    messages = {case: runs[2].verdict(f"test_it[{case}]", "peak")["message"] for case in FAULTS}
    assert "[1024, 1024] float32, held by model.scratch" in messages["buffer"]
    assert "[1024, 2048] float16, held by model.cache" in messages["lazy"]


def test_a_renamed_function_does_not_hide_the_line_at_fault(runs):
    changes = runs[2].verdict("test_it[renamed_too]", "peak")["changes"]
    assert [c["line"]["number"] for c in changes if c["line"]] == [line_with("copy", "wide =")]


def test_harmless_edits_raise_no_alarm_and_change_no_baseline(runs, tmp_path):
    base, head, run = runs
    for case in HARMLESS:
        assert run.outcomes()[f"test_it[{case}]"] == "passed"

    def entries(folder):
        memprofile(head, "merge", "report.json", "--update-baselines", "--baselines", folder)
        return json.loads((folder / "test_it.json").read_bytes())["tests"]

    stored = base.baselines()["test_it.json"]
    (tmp_path / "test_it.json").write_bytes(stored)
    before, updated, afresh = (
        json.loads(stored)["tests"],
        entries(tmp_path),
        entries(tmp_path / "a"),
    )
    for case in HARMLESS:
        key = f"test_it[{case}]"
        assert updated[key] == before[key]
        assert (afresh[key] == before[key]) == (case != "renamed")
    assert updated["test_it[buffer]"] != before["test_it[buffer]"]


def test_a_gain_comes_with_the_command_that_locks_it_in(runs):
    run = runs[2]
    assert run.outcomes()["test_it[gain]"] == "passed"
    shown = run.output.partition("GAIN test_it.py::test_it[gain], model\n")[2]
    assert re.search(r"down by 4 MiB.*\n +-4 MiB +gone +models/gain.py: .*self.table", shown)
    assert "pytest 'test_it.py::test_it[gain]' --update-baselines" in shown


def test_the_annotation_is_on_the_allocating_line(runs):
    printed = memprofile(runs[1], "report", "report.json", "-q", "--annotations")
    for case, (_, _, text, _) in FAULTS.items():
        assert f"::error file=models/{case}.py,line={line_with(case, text)}," in printed


def test_the_summary_opens_with_the_same_table_from_a_baseline_and_from_diff(runs):
    base, head, _ = runs
    gated = memprofile(head, "report", "report.json", "--markdown", "-")
    compared = memprofile(head, "diff", base.path / "report.json", "report.json", "--markdown", "-")
    table = gated.split("\n\n")[1]
    assert table == compared.split("\n\n")[1]
    rows = {re.search(r"\[(\w+)\]", row)[1]: row for row in table.splitlines()[2:]}
    assert rows.keys() == CHANGED.keys() - HARMLESS.keys()
    assert "+4&nbsp;MiB" in rows["dtype"]
    assert "-4&nbsp;MiB" in rows["gain"]


@pytest.mark.parametrize(
    "filename",
    [
        "<string>",
        "<eval_with_key>.17",
        "<eval_with_key>.3 from /src/model.py:10 in forward",
        "/env/site-packages/torch_npu/utils/_module.py",
        "/env/site-packages/torch_npu/dynamo/torchair/core/graph.py",
        "/tmp/torchinductor_ci/ab/output_code.py",
        f"/any/cache/5x/c{'5xq' * 17}.py",
        "/home/ci/.cache/vllm/torch_compile_cache/0a1b2c3d4e/rank_0_0/computation_graph.py",
        "/tmp/tmpk3_x9a0q.py",
        subprocess.__file__,
    ],
)
def test_torch_and_generated_code_allocate_for_their_caller(filename):
    model, runner = Frame("/src/model.py", 7, "forward"), Frame("/src/runner.py", 9, "run")
    assert site_among([(filename, 1, "call"), model, (filename, 2, "call"), runner]) == (
        model,
        runner,
    )
    assert site_among([(filename, 1, "call")]) is None


def test_a_file_has_one_name_installed_or_in_any_checkout(tmp_path):
    revision = "0123abcd" * 5
    for name in ("a/pyproject.toml", "a/__init__.py", "a/pkg/__init__.py", "b/pkg/__init__.py"):
        Project(tmp_path).write(name, "")
    for folder in ("a", "b", "env/site-packages"):
        assert package_path(f"{tmp_path}/{folder}/pkg/{revision}/ops.py") == "pkg/*/ops.py"


def test_like_statements_are_told_apart_and_a_lost_source_still_has_a_name(tmp_path):
    file = Project(tmp_path).write("m.py", "def f(x):\n    x = g(\n  x)\n    x = g(x)\n")
    names = [place_of(Site(Frame(str(file), line, "f"))).name for line in (1, 2, 3, 4)]
    assert names == ["m.py: f", "m.py: f: x = g", "m.py: f: x = g", "m.py: f: x = g #2"]
    lost = Frame(str(tmp_path / "lost.py"), 3, "torch_dynamo_resume_in_forward_at_12")
    assert place_of(Site(lost)).name == "lost.py: forward"


def test_a_registered_buffer_is_known_by_its_name(tmp_path):
    file = tmp_path / "m.py"
    file.write_text("def f(m):\n    m.register_buffer('cos', a)\n    m.register_buffer('sin', a)\n")
    names = [place_of(Site(Frame(str(file), line, "f"), None)).name for line in (2, 3)]
    assert names == [f"m.py: f: m.register_buffer({name})" for name in ("cos", "sin")]


@pytest.mark.parametrize("device", ["virtual:4GiB", "virtual:cuda"])
def test_a_leak_of_ever_new_shapes_is_named_and_annotated_on_its_line(project, device):
    where = "cuda" if "cuda" in device else "cpu"
    source = f"""
        import torch

        class Leak(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.seen = []

            def forward(self, rows):
                self.seen.append(torch.empty(rows, 256, device={where!r}))

        def test_it(memprofile):
            model = memprofile.start(Leak)
            for rows in range(300, 340):
                model(rows)
    """
    project.write("test_it.py", source)
    project.gate(f"--memprofile-device={device}", env={"GITHUB_WORKSPACE": str(project.path)})
    output = "".join(annotations(read_report(project.path / "report.json")))
    lines = (project.path / "test_it.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "append" in text)
    assert "held by Leak.seen[...]" in output
    assert f"::error file=test_it.py,line={line},title=memprofile request_leak" in output
