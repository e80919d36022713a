"""`memprofile bisect` and `memprofile history`."""

import json

import pytest

from tests.revisions.conftest import DEVICE, TESTS, buffer, model

pytestmark = pytest.mark.long

BROKEN = "raise ImportError('a broken commit')"


@pytest.mark.slow
def test_bisect_steps_over_a_broken_commit_and_history_names_the_step(clone, tmp_path):
    good = clone.commit("good")
    clone.commit("words", {"README.md": "words"})
    broken = clone.commit("broken", {"engine/model.py": BROKEN})
    clone.commit("mended", {"engine/model.py": "\n" + model()})
    culprit = clone.commit("<b>grown</b>", {"engine/model.py": buffer(8)})
    clone.commit("renamed", {"tests/test_model.py": TESTS.replace("test_model", "test_start")})

    found = clone.memprofile("bisect", good, "main", "--", DEVICE)
    assert found.status == 0
    assert "stepped over: in the head, it failed: ImportError: a broken commit" in found.err
    assert f"The first commit at fault is\n  {culprit} <b>grown</b>" in found.out
    assert "engine/model.py:10" in found.out

    page, figures = tmp_path / "history.html", tmp_path / "history.json"
    outputs = ("--html", page, "--json", figures)
    history = clone.memprofile("history", f"{good}..", *outputs, "--", DEVICE)
    assert history.status == 0
    assert history.err.count("from the cache") == 4  # all that ran in the search
    assert "5 of 6 commits ran whole" in history.out
    saved = json.loads(figures.read_text())
    assert [point["commit"] for point in saved["points"] if not point["measured"]] == [broken]
    assert [point["commit"] for point in saved["points"] if point["alarms"]] == [culprit]
    [step] = next(each for each in saved["series"] if each["figure"] == "weights")["steps"]
    assert (step["position"], step["change"]) == (4, 8 * 2**20)
    html = page.read_text()
    assert f"{culprit[:10]} &lt;b&gt;grown&lt;/b&gt;, engine/model.py:10 in Model.__init__" in html


@pytest.mark.slow
def test_bisect_does_not_guess_between_commits_that_cannot_run(clone):
    good = clone.commit("good")
    broken = clone.commit("broken", {"engine/model.py": BROKEN})
    bad = clone.commit("bad", {"engine/model.py": buffer(8)})
    found = clone.memprofile("bisect", good, bad, "--", DEVICE)
    assert found.status == 2
    assert f"  {broken} broken\n  {bad} bad" in found.out

    assert "name another good commit" in clone.memprofile("bisect", broken, bad, "--", DEVICE).err

    none = clone.memprofile("bisect", good, bad, "--check", "teardown", "--", DEVICE)
    assert none.status == 2
    assert "shows no regression" in none.err
