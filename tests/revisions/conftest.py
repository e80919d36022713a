import json
import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

from tests.project import ROOT

MODEL = """\
import torch

KEPT = []


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(2**20))
        {extra}
"""
TESTS = """\
def test_model(memprofile):
    from engine.model import Model

    memprofile.start(Model)
"""
DEVICE = "--memprofile-device=virtual:1GiB"


def model(extra="pass"):
    return MODEL.format(extra=extra)


def buffer(mib):
    return model(f"self.staging = torch.empty({mib} * 2**18)")


class Clone:
    """A git repository of a small package and its test."""

    def __init__(self, folder):
        self.path, self.cache = folder / "clone", folder / "cache"
        self.path.mkdir()
        self.git("init", "--quiet", "--initial-branch=main")
        self.write(
            {
                "pytest.ini": "[pytest]\n",
                ".gitignore": "__pycache__/\n*.so\n",
                "engine/__init__.py": "",
                "engine/model.py": model(),
                "tests/test_model.py": TESTS,
            }
        )

    def git(self, *words):
        author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        done = subprocess.run(
            ["git", *author, *words], cwd=self.path, check=True, capture_output=True, text=True
        )
        return done.stdout.strip()

    def write(self, files):
        for name, text in files.items():
            file = self.path / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink() if text is None else file.write_text(textwrap.dedent(text))

    def commit(self, subject, files=None):
        self.write(files or {})
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")

    def start(self, *words, cwd=".", **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        env = {"MEMPROFILE_CACHE_DIR": str(self.cache), "PYTHONPATH": str(ROOT), **variables}
        return subprocess.Popen(
            [sys.executable, "-m", "pytest_memprofile._cli", *map(str, words)],
            cwd=self.path / cwd,
            env=inherited | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def memprofile(self, *words, **options):
        process = self.start(*words, **options)
        out, err = process.communicate(timeout=600)
        print(err, out, sep="\n")  # shown if the test fails
        return SimpleNamespace(status=process.returncode, out=out, err=err)


@pytest.fixture(scope="session")
def native_builds(tmp_path_factory):
    """So that each clone's own cache need not compile the meter again."""
    from pytest_memprofile._compiler import cache_folder
    from pytest_memprofile._meters.native.build import built_library

    built_library()
    return list(cache_folder().glob("*.so"))


@pytest.fixture
def clone(tmp_path, native_builds):
    clone = Clone(tmp_path)
    clone.cache.mkdir(mode=0o700)
    for library in native_builds:
        (clone.cache / library.name).symlink_to(library)
    return clone


@pytest.fixture
def offline_uv(tmp_path, index, monkeypatch):
    """Has uv install from the test module's `index` alone, with empty caches."""
    config = tmp_path / "uv.toml"
    config.write_text(f"no-index = true\nfind-links = [{json.dumps(str(index))}]\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(config))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("MEMPROFILE_CACHE_DIR", str(tmp_path / "cache"))
