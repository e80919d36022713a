import pytest

from pytest_memprofile._data.trace import UNKNOWN_FILE
from pytest_memprofile._revisions.git import Changes
from pytest_memprofile._revisions.run_cache import Run
from pytest_memprofile._revisions.selection import apart_from_the_rest, out_of_reach
from tests.reports.samples import encoder, record, report

LOADED = {
    "dense": ["pkg/core.py", "t/dense.py"],
    "moe": ["pkg/core.py", "pkg/moe/route.py", "docs/a.json"],
}


@pytest.mark.parametrize(
    ("kind", "path", "left_out"),
    [
        ("edited", "pkg/core.py", set()),
        ("edited", "pkg/moe/route.py", {"dense"}),
        ("edited", "pkg/unused.py", {"dense", "moe"}),
        ("edited", "docs/logo.png", {"dense", "moe"}),
        ("edited", "README.md", {"dense", "moe"}),
        ("added", "pkg/NOTES.md", {"dense", "moe"}),
        ("edited", "docs/a.json", {"dense"}),
        ("added", "docs/b.json", {"dense"}),
        ("edited", "pkg/limits.json", set()),
        ("edited", "requirements.txt", set()),
        ("added", "t/conftest.py", set()),
        ("added", "pkg/moe/plugin.py", {"dense"}),
        ("added", "pkg/moe/plugins/__init__.py", {"dense"}),
        ("deleted", "pkg/moe/optional.py", {"dense"}),
        ("added", "examples/new.py", {"dense", "moe"}),
    ],
)
def test_a_test_is_left_out_only_if_the_change_cannot_reach_it(kind, path, left_out):
    none = dict.fromkeys(("edited", "added", "deleted"), frozenset())
    changes = Changes(**none | {kind: frozenset([path])}, old_names={})
    assert out_of_reach({**LOADED, "unknown": [], "lost": [UNKNOWN_FILE]}, changes) == left_out


@pytest.mark.parametrize(
    ("again", "left_out"),
    [("own", {"first", "second", "inside"}), ("second", {"own", "inside"}), ("inside", set())],
)
def test_tests_that_share_a_process_run_together(again, left_out):
    pids = {"first": 1, "second": 1, "own": 2, "inside": 3}
    tests = report(*(record(test, encoder(pid=pid)) for test, pid in pids.items()))
    assert apart_from_the_rest(pids.keys() - {again}, Run(tests, in_pytest=("inside",))) == left_out
