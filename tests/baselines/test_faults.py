import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from pytest_memprofile._baselines import BaselineStore
from pytest_memprofile._baselines.file_format import read_entries
from tests.baselines.actors import suite
from tests.baselines.files import snapshot

ROOT = Path(__file__).parents[2]


def start(*arguments):
    command = [sys.executable, "-B", "-m", "tests.baselines.actors", *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True)


def act(*arguments):
    with start(*arguments) as actor:
        output, _ = actor.communicate()
    assert actor.returncode == 0
    return output


@pytest.fixture
def before(tmp_path):
    BaselineStore(tmp_path).update(suite(8))
    return snapshot(tmp_path)


def test_a_kill_in_mid_update_leaves_every_file_whole(tmp_path, before):
    counts = json.loads(act("kill_updates", tmp_path, 100))

    assert counts["damaged"] == 0
    assert counts["cut"] > 0, "no kill fell inside a write, so this proved nothing"
    BaselineStore(tmp_path).update(suite(8))
    assert snapshot(tmp_path) == before


def test_concurrent_updates_of_one_module_lose_nothing(tmp_path):
    with ExitStack() as stack:
        racers = [stack.enter_context(start("race", tmp_path, name)) for name in "abc"]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            racer.stdin.close()

    assert [racer.returncode for racer in racers] == [0, 0, 0]
    assert list(snapshot(tmp_path)) == ["test_x.json"]
    assert len(read_entries(tmp_path / "test_x.json")) == 90


def test_a_disk_that_fills_at_the_last_file_changes_none(tmp_path, before):
    output = act("with_room_for", tmp_path, len(before["test_3.json"]) - 100)

    assert f"cannot write {tmp_path / 'test_3.json'}" in output
    assert snapshot(tmp_path) == before


def test_a_read_only_folder(tmp_path, before):
    tmp_path.chmod(0o555)
    try:
        output = act("without_privileges", tmp_path)
    finally:
        tmp_path.chmod(0o700)

    assert "cannot write test_0.json: Permission denied" in output
    assert snapshot(tmp_path) == before
