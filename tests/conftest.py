import os

import pytest

from tests.project import Project

# pytester moves HOME, and the runs inside it should still find the models and the compiled meter.
_CACHE = os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))  # noqa: PTH111
os.environ.setdefault("HF_HOME", f"{_CACHE}/huggingface")


@pytest.fixture
def project(pytester):
    return Project(pytester.path)


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    """For tests that read different parts of one slow run."""
    return Project(tmp_path_factory.mktemp("project"))
