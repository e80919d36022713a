"""`memprofile setup`, with the real uv and a package index in a folder.

The index's packages are empty stand-ins with the real ones' names. `make demo-compare` installs
the real ones.
"""

import shutil
import subprocess
import sysconfig
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._revisions import venvs, wheels
from pytest_memprofile._revisions.environments import Choices, cached_environment
from pytest_memprofile._revisions.extensions import borrowed_extension
from pytest_memprofile._revisions.pins import PinError, pins_of_checkout
from pytest_memprofile._revisions.wheels import write_wheel
from tests.revisions.conftest import Clone

EXTENSION = f"vllm_ascend_C{sysconfig.get_config_var('EXT_SUFFIX')}"
PLUGINS = {"vllm.platform_plugins": ["ascend = vllm_ascend:register"]}
REQUIREMENTS = "torch==2.10.0+cpu  # a comment\ntriton-ascend==3.2.1\nfastapi<0.124\n"
CHECKOUT = {
    "vllm_ascend/__init__.py": "",
    ".github/vllm-release-tag.commit": "v0.27.1\n",
    "requirements.txt": REQUIREMENTS,
    "requirements-dev.txt": "-r requirements.txt\nmodelscope==1.35\nxlite==0.2\n",
    "setup.py": f"raise SystemExit('never run')\nsetup(entry_points={PLUGINS})",
}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")

    def add(name, version, *requires, files=None):
        write_wheel(folder, name, version, files or {}, requires=requires, entry_points={})

    ours = (Requirement(each).name for each in metadata.requires("pytest-memprofile"))
    for name in {
        *ours,
        "av",
        "pytest-asyncio",
        "pytest-mock",
        "sentence-transformers",
        "soundfile",
    }:
        add(name, "8.99" if name == "pytest" else "99")
    for name, *versions in (("torch", "2.10.0", "2.13.0"), ("modelscope", "1.35", "1.40")):
        for version in versions:
            add(name, version)
    add("fastapi", "0.123")
    add("fastapi", "0.136")
    add("vllm", "0.27.1", "torch==2.13.0", "fastapi>=0.133", "flashinfer-python")
    add("vllm", "0.35.0", "torch==2.13.0")
    for release, torch, binary in (
        ("0.25.1rc1", "2.10.0", "\0route(Tensor x) -> Tensor\0norm(Tensor x) -> Tensor"),
        ("0.26.0rc1", "2.10.0", "\0norm(Tensor x, float eps) -> Tensor"),
        ("0.35.0rc1", "2.13.0+cpu", "\0fused(Tensor x) -> Tensor"),
    ):
        files = {f"vllm_ascend/{EXTENSION}": binary, "vllm_ascend/__init__.py": ""}
        add("vllm-ascend", release, f"torch=={torch}", files=files)
    return folder


@pytest.fixture
def checkout(tmp_path, offline_uv, monkeypatch):
    monkeypatch.setattr(venvs, "_editable_clone", lambda: None)  # that needs hatchling
    clone = Clone(tmp_path)
    clone.commit("pins", CHECKOUT)
    return clone


def installed(venv):
    path = list(map(str, venv.glob("lib/*/site-packages")))
    return {each.name: each for each in metadata.distributions(path=path)}


def test_a_checkout_gets_its_own_pins_and_the_nearest_extension(checkout, command, tmp_path):
    result = command("setup", str(checkout.path), "--venv", "env")
    assert result.status == 0
    assert "torch 2.10.0+cpu is not on the index; 2.10.0 takes its place" in result.err
    found = installed(tmp_path / "env")
    pinned = {"vllm": "0.27.1", "torch": "2.10.0", "fastapi": "0.123", "modelscope": "1.35"}
    assert {name: found[name].version for name in pinned} == pinned
    assert found["vllm-ascend"].version == "0.26.0rc1"
    assert found["vllm-ascend"].entry_points.names == {"ascend"}
    assert (tmp_path / "env/bin/memprofile").exists()
    ask = [tmp_path / "env/bin/python", "-Bc", "import vllm_ascend; print(vllm_ascend.__file__)"]
    assert subprocess.check_output(ask, text=True).startswith(str(checkout.path))
    assert checkout.git("status", "--porcelain", "--ignored") == ""

    assert command("setup", "--venv", "env").status == 0
    assert installed(tmp_path / "env")["vllm"].version == "0.35.0"
    assert "site-packages" in subprocess.check_output(ask, text=True)


@pytest.mark.parametrize(
    ("called", "declared", "release"),
    [
        ("norm", "", "0.26.0rc1"),
        ("route", "", "0.25.1rc1"),
        ("norm", 'ops.def("norm("\n "Tensor x) -> Tensor");', "0.25.1rc1"),
        ("fused", "", "0.26.0rc1"),  # the wheel that has it is for another torch
    ],
)
def test_the_extension_is_chosen_by_the_operators_that_the_code_calls(
    checkout, called, declared, release
):
    checkout.write({"vllm_ascend/op.py": f"ops._C_ascend.{called}()", "csrc/ops.cpp": declared})
    assert borrowed_extension(checkout.path, pins_of_checkout(checkout.path)).release == release


def test_environments_are_cached_by_their_pins(checkout, monkeypatch):
    said = []
    first = cached_environment(checkout.path, Choices(), said.append)
    checkout.write({"vllm_ascend/new.py": "", "requirements.txt": f"# moved\n{REQUIREMENTS}"})
    said.clear()
    assert cached_environment(checkout.path, Choices(), said.append) == first
    assert said == []
    checkout.write({"requirements.txt": REQUIREMENTS.replace("fastapi<0.124", "fastapi")})
    assert cached_environment(checkout.path, Choices(), said.append) != first


def test_the_pinned_commit_of_vllm_and_an_own_extension(checkout, command, tmp_path):
    (tmp_path / "vllm").mkdir()
    vllm = Clone(tmp_path / "vllm")
    project = {
        "pyproject.toml": '[project]\nscripts = {vllm = "vllm:main"}',
        "requirements/common.txt": "soundfile",
    }
    pinned = vllm.commit("pinned", {"vllm/__init__.py": "pinned = True", **project})
    vllm.commit("later", {"vllm/__init__.py": "pinned = False"})
    checkout.write({f"../built/{EXTENSION}": "mine", ".github/vllm-main-verified.commit": "0" * 40})
    words = ("setup", str(checkout.path), "--venv=env", f"--vllm={vllm.path}", "--extension=built")
    result = command(*words)
    assert result.status == 2
    assert f"mismatch: the checkout pins vLLM's commit {'0' * 40}" in result.err

    checkout.write({".github/vllm-main-verified.commit": pinned})
    assert command(*words).status == 0
    found = installed(tmp_path / "env")
    assert found["vllm"].version == f"0.27.2.dev0+g{pinned[:9]}"
    assert found["vllm"].locate_file("vllm/__init__.py").read_text() == "pinned = True"
    assert found["vllm-ascend"].locate_file(f"vllm_ascend/{EXTENSION}").read_text() == "mine"

    (tmp_path / "built" / EXTENSION).rename(tmp_path / "built/vllm_ascend_C.cpython-38-arm.so")
    assert "mismatch: the extension is vllm_ascend_C.cpython-38-arm.so" in command(*words).err


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"requirements.txt": "torch==2.11.0"}, "mismatch: this checkout pins torch 2.11.0"),
        ({".github/vllm-release-tag.commit": "v0.28.0"}, "could not install what is pinned"),
        ({".github/vllm-release-tag.commit": "main"}, "write a tag such as"),
        ({".github/vllm-release-tag.commit": None}, "cannot read"),
        ({"requirements.txt": "-e ."}, "not a package of the index"),
        ({"requirements.txt": "x @ file:///x.tar.gz"}, "not a package of the index"),
        ({"setup.py": "setup(entry_points=find())"}, "does not spell out its entry_points"),
        ({"vllm_ascend/__init__.py": None}, "has no vllm_ascend package"),
        ({"../env/thesis.txt": "mine"}, "exists and is no virtual environment"),
    ],
)
def test_what_cannot_be_installed_is_named(checkout, command, files, said):
    checkout.write(files)
    result = command("setup", str(checkout.path), "--venv", "env")
    assert result.status == 2
    assert said in result.err


def test_no_network_is_not_blamed_on_the_revision(checkout, monkeypatch):
    (checkout.path.parent / "uv.toml").write_text("")
    monkeypatch.setenv("UV_OFFLINE", "1")
    with pytest.raises(MemprofileError, match="the network cannot be reached") as raised:
        cached_environment(checkout.path, Choices(), print)
    assert not isinstance(raised.value, PinError)


def test_a_full_disk_is_named(checkout, command, monkeypatch):
    full = lambda *_, **__: shutil.copyfile(__file__, "/dev/full")  # noqa: E731
    monkeypatch.setattr(wheels, "write_wheel", full)
    result = command("setup", str(checkout.path), "--venv", "env")
    assert result.status == 2
    assert "the disk is full" in result.err


@pytest.mark.parametrize(("use", "vllm"), [('vllm_version_is("0.27.1")', "0.27.1"), ("", "0.28.0")])
def test_code_for_vllms_main_branch_alone_gets_the_next_release(checkout, use, vllm):
    checkout.write({"vllm_ascend/utils.py": "def vllm_version_is(): ...", "vllm_ascend/a.py": use})
    assert pins_of_checkout(checkout.path).vllm == vllm


def test_pins_read_the_same_as_windows_saves_them(checkout):
    clean = pins_of_checkout(checkout.path)
    for name, text in CHECKOUT.items():
        (checkout.path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert pins_of_checkout(checkout.path) == clean
