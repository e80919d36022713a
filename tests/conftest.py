from types import SimpleNamespace

import pytest

from pytest_memprofile._cli import main
from tests.project import Project


@pytest.fixture
def project(tmp_path_factory, monkeypatch):
    # Not pytester, which unloads what the test has imported, and torch cannot be imported twice.
    folder = tmp_path_factory.mktemp("project")
    monkeypatch.chdir(folder)
    return Project(folder)


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    """For tests that read different parts of one slow run."""
    return Project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `memprofile` in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(arguments)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
