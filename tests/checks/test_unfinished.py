"""Tests that stop or skip before their end, on made-up profiles."""

from dataclasses import replace

import pytest

from pytest_memprofile._data.figures import figures_of
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Requests, Sleep
from pytest_memprofile._reports.digest import Digest
from pytest_memprofile._revisions.comparison import compare
from pytest_memprofile._verdicts.unfinished import stopped_early
from tests.reports.samples import NPU, encoder, record, report

STOP = "test_x.py:9: KeyError: 'text'"
NO_ROOM = "ValueError: No available memory for the cache blocks"


def served(count, **changes):
    return encoder(requests=Requests(count, (0,), (0,), (0,)), **changes)


def shortfalls(now, before, vanished=(), **changes):
    stored = {profile.key: replace(figures_of(profile), **changes) for profile in before}
    return [v.headline.partition(": ")[2] for v in stopped_early(STOP, now, stored, vanished)]


def test_fewer_requests_fail_and_as_many_or_more_pass():
    assert shortfalls([served(2)], [served(3)]) == ["vit got 2 of 3 requests"]
    assert shortfalls([served(3)], [served(3)]) == shortfalls([served(4)], [served(3)]) == []


def test_replicas_may_share_the_requests_in_any_way():
    before = [served(3), served(1, rank=1)]
    assert shortfalls([served(1), served(3, rank=1)], before) == []
    assert shortfalls([served(1), served(2, rank=1)], before) == ["vit got 3 of 4 requests"]


def test_an_entry_with_no_count_is_held_to_what_it_has():
    assert shortfalls([served(1)], [served(3)], request_count=None) == []
    idle = encoder(phases=())
    assert shortfalls([idle], [served(3)], request_count=None) == ["vit got no request"]


def test_stopping_before_a_sleep_fails():
    slept = served(1, sleep=Sleep(1, 0, left_bytes=0))
    assert shortfalls([served(1)], [slept]) == ["vit was not put to sleep"]


def test_a_renamed_instance_is_not_one_that_was_left_out():
    assert shortfalls([served(1)], [], ["old"]) == []
    assert shortfalls([served(1)], [served(1)], ["old"]) == ["old was not started or used"]


def compared(base, head):
    return Digest(compare(report(*base), report(*head), same_tests=False))


@pytest.mark.parametrize(
    ("count", "stopped_by", "fails"), [(2, STOP, True), (3, STOP, False), (2, None, False)]
)
def test_a_comparison_holds_the_head_to_the_bases_requests(count, stopped_by, fails):
    base = record("t.py::test", served(3), stopped_by=STOP)
    head = record("t.py::test", served(count), stopped_by=stopped_by)
    assert compared([base], [head]).has_failures == fails


def left(outcome, **changes):
    profile = encoder(**{"raised": NO_ROOM, **changes})
    return record("t.py::test", profile, outcome=outcome, body_passed=False, verdicts=())


@pytest.mark.parametrize("outcome", ["skipped", "xfailed"])
def test_a_comparison_fails_a_skip_for_lack_of_memory(outcome):
    base, head = [record("t.py::test")], left(outcome)
    assert compared(base, [head]).has_failures
    assert not compared(base, [left(outcome, raised="KeyError")]).has_failures
    turned_off = replace(head, policy=Policy(disabled=("out_of_memory",)))
    assert not compared(base, [turned_off]).has_failures


def test_a_device_that_is_too_small_on_both_sides_blocks_nothing():
    both = [record("t.py::test", encoder(device=NPU)), left("skipped")]
    assert not compared(both, both).failed
