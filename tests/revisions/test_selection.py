import pytest

from pytest_memprofile._revisions.git import Changes
from pytest_memprofile._revisions.selection import out_of_reach

LOADED = {"dense": ["pkg/core.py", "t/dense.py"], "moe": ["pkg/core.py", "pkg/moe/route.py"]}


@pytest.mark.parametrize(
    ("kind", "path", "left_out"),
    [
        ("edited", "pkg/core.py", set()),
        ("edited", "pkg/moe/route.py", {"dense"}),
        ("edited", "pkg/unused.py", {"dense", "moe"}),
        ("edited", "docs/logo.png", {"dense", "moe"}),
        ("edited", "README.md", {"dense", "moe"}),
        ("edited", "prompt.md", {"moe"}),  # which a test names
        ("edited", "tools/serve.py", {"moe"}),
        ("edited", "pkg/limits.json", set()),
        ("edited", "requirements.txt", set()),
        ("added", "t/conftest.py", set()),
        ("added", "pkg/moe/plugin.py", {"dense"}),
        ("added", "pkg/moe/plugins/__init__.py", {"dense"}),
        ("deleted", "pkg/moe/optional.py", {"dense"}),
        ("added", "examples/new.py", {"dense", "moe"}),
    ],
)
def test_a_test_is_left_out_only_if_the_change_cannot_reach_it(tmp_path, kind, path, left_out):
    (tmp_path / "t").mkdir()
    (tmp_path / "t/dense.py").write_text("run('tools/serve.py', open('prompt.md'))")
    none = dict.fromkeys(("edited", "added", "deleted"), frozenset())
    changes = Changes(**none | {kind: frozenset([path])}, old_names={})
    assert out_of_reach({**LOADED, "unknown": []}, changes, tmp_path) == left_out
