"""`memprofile merge-driver`, under real git."""

import json
import os
import re
import subprocess

import pytest

from pytest_memprofile._baselines.file_format import read_entries
from pytest_memprofile._data.sizes import MiB
from tests.project import ROOT, Project

FILE = "baselines/test_it.json"


class Clone(Project):
    def git(self, *arguments, check=True):
        done = subprocess.run(["git", *arguments], cwd=self.path, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def commit(self, branch, files, *, start="main", record=False):
        self.git("checkout", "-q", *(["-b", branch, start] if branch != "main" else ["-B", branch]))
        for name, text in files.items():
            self.write(name, text)
        if record:
            assert self.update().status == 0
        self.git("add", "-A")
        self.git("commit", "-qm", branch)

    def merge(self, ours, theirs):
        self.git("checkout", "-qf", "--detach", ours)
        return self.git("merge", "--no-edit", theirs, check=False)

    def text(self, name=FILE):
        return (self.path / name).read_text()


@pytest.fixture
def clone(tmp_path, monkeypatch, command):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    clone = Clone(tmp_path)
    clone.git("init", "-qb", "main")
    clone.git("config", "user.name", "A")
    clone.git("config", "user.email", "a@example.com")
    clone.write(".gitignore", "report.json\n__pycache__\n")
    assert command("merge-driver", "--install").status == 0
    return clone


def stored(**weights):
    """All but an entry's first MiB is a place of its own, so that two changes add up."""

    def entry(n):
        places = {"first": MiB, **({f"up to {n}": (n - 1) * MiB} if n > 1 else {})}
        return {"weights_bytes": f"{n} MiB", "places": {"kept by load": places}}

    tests = {test: {"d": {"m": entry(n)}} for test, n in weights.items()}
    return json.dumps({"format": 2, "tests": tests}, indent=2)


def weights(clone):
    return {key.test: f.weights_bytes / MiB for key, f in read_entries(clone.path / FILE).items()}


def model(first="pass", second="pass", temporary=4):
    return {
        "model.py": f"""
            import torch

            MiB = 2**18

            class Model(torch.nn.Module):
                def __init__(self):
                    super().__init__()
                    {first}
                    self.linear = torch.nn.Linear(1024, 1024)
                    scratch = torch.zeros(32 * MiB)
                    del scratch
                    {second}

                def forward(self, x):
                    return self.linear(x) + torch.ones({temporary} * MiB).sum()
        """
    }


SUITE = """
    import torch
    from model import Model

    def test_model(memprofile):
        instance = memprofile.start(Model)
        with torch.inference_mode():
            instance(torch.ones(1, 1024))
"""


@pytest.mark.long
@pytest.mark.slow
def test_merged_baselines_pass_the_gate_on_the_merged_code_and_hide_nothing(clone):
    a, b = (f"self.{name} = torch.zeros(8 * MiB)" for name in "ab")
    clone.commit("main", {"test_it.py": SUITE, **model()}, record=True)
    clone.commit("a", model(first=a), record=True)
    clone.commit("b", model(second=b, temporary=12), record=True)
    clone.commit("picked", model(a, b, temporary=12), record=True)
    truth = clone.text()

    for ours, theirs in (("a", "picked"), ("picked", "b"), ("b", "a"), ("a", "b")):
        done = clone.merge(ours, theirs)
        assert done.returncode == 0, done.stderr
        assert clone.text() == truth
    assert clone.gate().status == 0
    clone.write("model.py", model(a, f"{b}; self.c = torch.zeros(2 * MiB)", 12)["model.py"])
    assert ("peak", "Model") in clone.gate().failures("test_model")


def test_entries_merge_in_a_rebase_and_in_a_file_that_both_sides_added(clone):
    clone.commit("main", {})
    clone.commit("a", {FILE: stored(one=1, both=1)})
    clone.commit("b", {FILE: stored(two=3, both=1)})
    assert clone.merge("a", "b").returncode == 0
    assert weights(clone) == {"one": 1, "both": 1, "two": 3}

    clone.commit("c", {FILE: stored(both=10)}, start="a")
    clone.commit("d", {FILE: stored(one=1, both=6)}, start="a")
    clone.git("rebase", "c")
    assert weights(clone) == {"both": 15}


def test_a_conflict_names_the_entry_and_the_remedy(clone):
    clone.commit("main", {FILE: stored(kept=1, lost=1)})
    clone.commit("a", {FILE: stored(kept=3)})
    clone.commit("b", {FILE: stored(kept=5, lost=9)})
    done = clone.merge("a", "b")
    assert clone.git("status", "--short").stdout == f"UU {FILE}\n"
    for text in (done.stderr, clone.text()):
        assert "lost, m on d: one side removed it" in text
        assert "--memprofile-update" in text
    clone.write(FILE, re.sub(r"(?ms)^<<<<<<<.*^=======\n|^>>>>>>>.*?\n", "", clone.text()))
    assert weights(clone) == {"kept": 7, "lost": 9}


def test_an_unreadable_side_is_a_conflict_and_another_tools_file_merges_as_text(clone):
    other, lines = "baselines/accuracy.json", "[\n{},\n0,\n0,\n{}\n]\n"
    newer = stored(a=2).replace('"format": 2', '"format": 99')
    clone.commit("main", {FILE: stored(a=1), other: lines.format(0, 0)})
    clone.commit("a", {FILE: stored(a=5), other: lines.format(1, 0)})
    clone.commit("b", {FILE: newer, other: lines.format(0, 2)})
    assert "their side has format 99" in clone.merge("a", "b").stderr
    assert newer in clone.text()
    assert stored(a=5) in clone.text()
    assert clone.text(other) == lines.format(1, 2)


@pytest.mark.parametrize(
    "file",
    [ROOT / "tests/baselines/format_1.json", *sorted((ROOT / "baselines").rglob("*.json"))],
    ids=lambda file: file.name,
)
def test_the_projects_own_files_come_through(file, command, tmp_path):
    (tmp_path / "base").touch()
    (tmp_path / "ours").write_text(stored(new=1))
    assert command("merge-driver", "base", "ours", str(file)).status == 0
    assert read_entries(file).items() < read_entries(tmp_path / "ours").items()


def test_installing_again_changes_nothing_and_keeps_other_lines(clone, command, monkeypatch):
    (clone.path / ".gitattributes").write_bytes(b"*.png binary\r\n*.txt text")
    (clone.path / "sub").mkdir()
    monkeypatch.chdir("sub")
    states = []
    for _ in range(2):
        assert command("merge-driver", "--install", "--baselines", "my [1] files").status == 0
        states.append((clone.text(".gitattributes"), clone.text(".git/config")))
    assert states[0] == states[1]
    assert states[0][0].startswith("*.png binary\n*.txt text\n")
    paths = "sub/my [1] files/a.json", "sub/my [1] files/b/c.json", "sub/a.json"
    answers = clone.git("check-attr", "merge", *paths).stdout.splitlines()
    assert [line.split()[-1] for line in answers] == ["memprofile", "memprofile", "unspecified"]


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ((), "give BASE OURS THEIRS"),
        (("a", "b", "c"), "cannot read a"),
        (("--install", "a"), "takes no files"),
        (("--baselines", "a"), "add --install"),
        (("--install", "--baselines", ".."), "not a folder inside"),
    ],
)
def test_wrong_arguments(clone, command, arguments, remedy):
    done = command("merge-driver", *arguments)
    assert done.status == 2
    assert remedy in done.err


def test_installing_needs_a_clone(command, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert "in a git work tree" in command("merge-driver", "--install").err
