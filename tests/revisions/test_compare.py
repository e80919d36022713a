"""`memprofile compare` on real repositories, with real gated runs on the generic device."""

import json
import os
import signal
import time

import psutil
import pytest

from pytest_memprofile._revisions.git import Repository
from tests.project import ROOT
from tests.revisions.conftest import DEVICE, TESTS, Clone, buffer, model

pytestmark = pytest.mark.long

OUTLIVES = "KEPT.append(torch.empty({} * 2**18))"


def snapshot(folder):
    return {f: (f.read_bytes(), f.stat().st_mode) for f in folder.rglob("*") if f.is_file()}


def test_uncommitted_growth_fails_at_its_line_and_nothing_is_touched(clone, tmp_path):
    base = clone.commit("base")
    clone.write({"engine/model.py": buffer(4)})
    clone.git("add", "engine/model.py")
    clone.write({"engine/model.py": buffer(8), "notes.md": "untracked"})
    before = snapshot(clone.path)
    outputs = ("--annotations", "--json", tmp_path / "r.json", "--markdown", tmp_path / "r.md")

    grown = clone.memprofile("compare", "main", *outputs, "--", "tests", DEVICE)
    assert grown.status == 1
    assert "up by 8 MiB" in grown.out
    assert "::error file=engine/model.py,line=10," in grown.out
    assert snapshot(clone.path) == before
    code = {each["name"]: each for each in json.loads((tmp_path / "r.json").read_text())["code"]}
    assert (code["base"]["commit"], code["base"]["modified"]) == (base, False)
    assert (code["head"]["commit"], code["head"]["modified"]) == (base, True)
    assert code["engine"]["path"].startswith(str(clone.cache))
    assert base[:10] in (tmp_path / "r.md").read_text()

    clone.write({"engine/model.py": model("self.name = 'harmless'")})
    mended = clone.memprofile("compare", "main", "--", "tests", DEVICE)
    assert mended.status == 0
    assert mended.err.count("from the cache") == 1
    assert "left out" not in mended.out


@pytest.mark.slow
def test_a_fault_of_the_base_is_shown_and_fails_only_when_it_grows(clone):
    clone.commit("base", {"engine/model.py": model(OUTLIVES.format(32))})
    same = clone.commit("same", {"engine/model.py": "# moved\n" + model(OUTLIVES.format(32))})
    clone.commit("worse", {"engine/model.py": model(OUTLIVES.format(48))})
    result = clone.memprofile("compare", "main~2", same, "--", DEVICE)
    assert result.status == 0
    assert "known: the base has it too" in result.out
    result = clone.memprofile("compare", same, "main", "--", DEVICE)
    assert result.status == 1
    assert "it has grown by 16 MiB" in result.out


@pytest.mark.slow
def test_only_the_tests_that_a_change_can_reach_run(clone):
    """The second test's code is loaded in a child process alone."""
    other = TESTS.replace("test_model", "test_other").replace(
        "    from engine.model import Model\n",
        "    def Model():\n        from engine.other import Model\n\n        return Model()\n",
    )
    separate = other.replace("start(Model)", 'start(Model, process="separate")')
    first = TESTS.replace("start(Model)", 'start(Model, process="separate")')
    tests = {"tests/test_model.py": first, "tests/test_other.py": separate}
    clone.commit("base", {"engine/other.py": model(), **tests})

    clone.write({"README.md": "words"})
    result = clone.memprofile("compare", "main", "--", DEVICE)
    assert result.status == 0
    assert "left out 2 tests" in result.out

    clone.write({"engine/other.py": buffer(8)})
    result = clone.memprofile("compare", "main", "--", DEVICE)
    assert result.status == 1
    assert "left out 1 test " in result.out
    assert "FAIL tests/test_other.py::test_other" in result.out

    result = clone.memprofile("compare", "main", "--all-tests", "--", DEVICE)
    assert result.status == 1
    assert "2 instances in 2 tests;" in result.out


def test_a_file_that_is_read_and_not_imported_reaches_its_test(clone):
    reading = 'self.staging = torch.empty(int(open(f"docs/{1 + 1}.md").read()) * 2**18)'
    clone.commit("base", {"engine/model.py": model(reading), "docs/2.md": "1"})
    clone.write({"docs/2.md": "9"})
    clone.git("update-index", "--assume-unchanged", "docs/2.md")
    assert clone.memprofile("compare", "main", "--", DEVICE).status == 1


@pytest.mark.slow
def test_submodules_and_build_outputs_are_copied(clone, tmp_path):
    (tmp_path / "library").mkdir()
    library = Clone(tmp_path / "library")
    library.commit("small", {"size": "1"})
    clone.git("-c", "protocol.file.allow=always", "submodule", "add", library.path, "library")
    using = (
        'self.staging = torch.empty(int(open("library/size").read()) * 2**18)',
        'assert open("engine/built.so").read() == "mine"',
        'open("engine/built.so", "w").write("overwritten")',
    )
    clone.commit("base", {"engine/model.py": model("; ".join(using)), "engine/built.so": "mine"})
    library.commit("large", {"size": "9"})
    clone.git("-C", "library", "pull", "--quiet")
    result = clone.memprofile("compare", "main", "--", "tests", DEVICE)
    assert (result.status, "up by 8 MiB" in result.out) == (1, True)
    assert (clone.path / "engine/built.so").read_text() == "mine"


@pytest.mark.slow
def test_an_installed_copy_cannot_stand_in_for_a_revision(clone, tmp_path):
    moved = {"engine/__init__.py": None, "engine/model.py": None}
    for folder in ("python", "../site-packages"):
        moved |= {f"{folder}/engine/__init__.py": "", f"{folder}/engine/model.py": model()}
    clone.commit("base", moved)
    installed = f"{ROOT}:{tmp_path}/site-packages"
    result = clone.memprofile("compare", "main", "--", DEVICE, PYTHONPATH=installed)
    assert result.status == 2
    assert f"put {clone.path}/python first in PYTHONPATH" in result.out
    followed = f"{clone.path}/python:{installed}"
    assert clone.memprofile("compare", "main", "--", DEVICE, PYTHONPATH=followed).status == 0


@pytest.mark.slow
def test_a_moved_and_renamed_test_is_followed(clone):
    padding = "# enough for git to know the file again\n" * 20
    clone.commit("base", {"tests/test_model.py": TESTS + padding})
    moved = TESTS.replace("test_model", "test_start") + padding
    clone.write({"tests/test_model.py": None, "tests/test_moved.py": moved})
    clone.write({"engine/model.py": buffer(8)})
    result = clone.memprofile("compare", "main", "--", "test_moved.py", DEVICE, cwd="tests")
    assert result.status == 1
    assert "test_start was tests/test_model.py::test_model in the base" in result.out
    assert "up by 8 MiB" in result.out


@pytest.mark.slow
def test_a_new_test_may_be_named_and_a_removed_one_is_no_pass(clone):
    clone.commit("base")
    clone.commit("added", {"tests/test_model.py": TESTS + TESTS.replace("test_model", "test_new")})
    named = ("tests/test_model.py::test_model", "tests/test_model.py::test_new", DEVICE)
    assert clone.memprofile("compare", "main~", "--", *named).status == 0
    clone.write({"tests/test_model.py": TESTS})
    result = clone.memprofile("compare", "main", "--", DEVICE)
    assert result.status == 2
    assert "could not compare tests/test_model.py::test_new" in result.out


@pytest.mark.slow
def test_tests_outside_the_checkout_run_again_when_they_change(clone, tmp_path):
    clone.commit("base")
    clone.write({"engine/model.py": buffer(8), "../suite/pytest.ini": "[pytest]\n"})
    clone.write({"../suite/test_it.py": "import helper\n" + TESTS, "../suite/helper.py": ""})
    command = ("compare", "main", "--", "../suite/test_it.py", DEVICE)
    assert clone.memprofile(*command).status == 1
    assert clone.memprofile(*command).err.count("from the cache") == 2
    clone.write({"../suite/helper.py": "changed = True"})
    assert "from the cache" not in clone.memprofile(*command).err


@pytest.mark.slow
def test_code_from_the_work_tree_cannot_stand_in_for_a_revision(clone):
    clone.commit("base", {"conftest.py": f"import sys\nsys.path.insert(0, {str(clone.path)!r})"})
    clone.write({"engine/model.py": buffer(8)})
    result = clone.memprofile("compare", "main", "--", DEVICE)
    assert result.status == 2
    assert "ran in place of the revision's own" in result.out


@pytest.mark.slow
def test_ctrl_c_ends_pytest_and_says_so(clone, tmp_path):
    started = tmp_path / "started"
    waiting = f"import pathlib, time\ndef test_it():\n    pathlib.Path({str(started)!r}).touch()\n"
    clone.commit("base", {"tests/test_model.py": waiting + "    time.sleep(600)"})
    process = clone.start("compare", "main", "--", DEVICE)
    while not started.exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    children = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGTERM)  # handled as Ctrl-C is, and not ignored under nohup
    _, err = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "interrupted; what was finished is kept" in err
    assert children
    assert not any(child.is_running() for child in children)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("compare", "mian"), "'mian' is not a commit"),
        (("compare", "main", "--", "--update-baselines"), "no baseline is stored"),
        (("compare", "main", "--python", "absent"), "is not a program"),
        (("compare", "main", "--with", "numpy"), "install what they need there"),
        (("compare", "main", "--", "--no-such-flag"), "unrecognized arguments: --no-such-flag"),
        (("compare", "main", "--", "tests/test_typo.py", DEVICE), "there is no such test"),
        (("compare", "main", "--", "-k", "absent", DEVICE), "select no test"),
        (("compare", "main", DEVICE), "go after `--`"),
        (("compare", "main~..main"), "is a range"),
        (("history", "main"), "is not a range"),
        (("history", "main..main"), "holds no commit"),
        (("bisect", "main", "main"), "name the good commit first"),
    ],
)
def test_bad_input_names_its_cause(clone, words, said):
    clone.commit("base")
    result = clone.memprofile(*words)
    assert result.status == 2
    assert said in result.err + result.out
    assert "Traceback" not in result.err


def test_a_test_finds_the_programs_of_its_own_environment(clone):
    finds = "import shutil, sys; assert shutil.which('memprofile').startswith(sys.prefix)\n"
    clone.commit("base", {"tests/test_model.py": finds + TESTS})
    assert clone.memprofile("compare", "main", "--", DEVICE, PATH=os.defpath).status == 0


def test_a_virtual_environment_that_git_does_not_ignore_is_no_part_of_the_work_tree(
    clone, monkeypatch
):
    monkeypatch.setenv("MEMPROFILE_CACHE_DIR", str(clone.cache))
    clone.commit("base")
    clone.write({".venv/pyvenv.cfg": "", ".venv/lib/a.py": ""})
    repository = Repository(clone.path)
    assert (repository.work_tree().modified, repository.ignored()) == (False, [".venv/"])
    clone.write({"new/a.py": ""})
    assert repository.work_tree().modified
