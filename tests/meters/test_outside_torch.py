"""Memory outside torch's allocator, against a stand-in driver."""

import os

import pytest

from pytest_memprofile._data.sizes import GiB, MiB
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.accelerator import own_row
from pytest_memprofile._meters.accelerator.own_row import OwnRow, Row
from tests.meters.rigs import build_rig, charged
from tests.meters.stand_in_allocator import CONTEXT

HOST_PID = 5_000_000  # beyond any real pid


@pytest.fixture
def container(monkeypatch):
    monkeypatch.setattr(own_row, "in_pid_namespace", lambda: True)


def outside(*accounts):
    return [account.usage().outside_torch for account in accounts]


def grow(rig, account, size):
    with charged(account):
        rig.allocator.outside[0] += size


def test_the_context_goes_to_whoever_started_the_device(stand_in):
    first, second = stand_in.account(), stand_in.account()
    with charged(first):
        kept = stand_in.allocate(GiB - 512)
    assert outside(first, second) == [CONTEXT, 0]
    assert first.usage().requested == kept.nbytes
    assert stand_in.meter.take_notes() == []


def test_a_context_that_was_there_before_is_nobodys(stand_in):
    stand_in.select(0)
    assert outside(stand_in.account()) == [0]


def test_growth_goes_to_the_owner_in_whose_turn_it_came(stand_in):
    first, second = stand_in.account(), stand_in.account()
    grow(stand_in, first, 40 * MiB)
    grow(stand_in, second, 7 * MiB)
    stand_in.allocator.outside[0] += 100 * MiB
    assert outside(first, second) == [CONTEXT + 40 * MiB, 7 * MiB]
    grow(stand_in, first, -40 * MiB)
    assert outside(first, second) == [CONTEXT, 7 * MiB]


@pytest.mark.parametrize("change", [GiB, -GiB])
@pytest.mark.parametrize("during_turn", [True, False])
def test_a_neighbours_change_is_not_ours(stand_in, change, during_turn):
    stand_in.allocator.neighbours[0] = 2 * GiB
    account = stand_in.account()
    with charged(account):
        stand_in.allocator.outside[0] += 40 * MiB
        stand_in.allocator.neighbours[0] += change if during_turn else 0
    stand_in.allocator.neighbours[0] += 0 if during_turn else change
    assert outside(account) == [CONTEXT + 40 * MiB]


def test_sleep_unmaps_what_torch_still_counts(stand_in):
    with charged(stand_in.account()) as account:
        weights = stand_in.allocate(GiB - 512)
    grow(stand_in, account, -GiB)
    assert (outside(account), account.usage().requested) == ([0], weights.nbytes)
    grow(stand_in, account, GiB)
    assert outside(account) == [CONTEXT]


def test_a_tensor_made_while_the_driver_answers_is_not_outside_torch(stand_in, monkeypatch):
    def answer_after_an_allocation(index, reserved):
        kept.append(stand_in.allocate(GiB))
        return stand_in.allocator.process_bytes(index)

    kept = []
    monkeypatch.setattr(stand_in.meter.backend, "process_bytes", answer_after_an_allocation)
    with charged(stand_in.account()) as account:
        assert outside(account) == [CONTEXT]
    assert len(kept) == 2


def test_the_driver_is_asked_only_if_free_memory_moved(stand_in):
    account = stand_in.account()
    before = stand_in.driver.calls
    outside(account, account)
    assert stand_in.driver.calls == before
    grow(stand_in, account, MiB)
    outside(account, account)
    assert stand_in.driver.calls == before + 1


@pytest.mark.usefixtures("container")
def test_among_host_pids_ours_is_the_newcomer(stand_in):
    stand_in.driver.own_pid = HOST_PID
    stand_in.driver.others = [(HOST_PID + 1, 3 * GiB)]
    account = stand_in.account()
    stand_in.driver.others.append((HOST_PID + 2, CONTEXT))
    grow(stand_in, account, 9 * MiB)
    assert outside(account) == [CONTEXT + 9 * MiB]
    assert stand_in.meter.take_notes() == []


@pytest.mark.usefixtures("container")
def test_a_process_that_cannot_be_found_is_measured_by_free_memory_and_says_so(stand_in):
    stand_in.select(0)
    stand_in.driver.own_pid = HOST_PID
    stand_in.driver.others = [(HOST_PID + 1, 3 * GiB)]
    account = stand_in.account()
    for _ in range(20):
        grow(stand_in, account, MiB)
        stand_in.allocator.neighbours[0] += 100 * MiB
    assert outside(account) == [20 * MiB]
    (note,) = stand_in.meter.take_notes()
    assert "under a pid that this container knows" in note


def test_a_truncated_list_is_reported(monkeypatch, tmp_path):
    rig = build_rig("stand-in npu", monkeypatch, tmp_path)
    rig.driver.others = [(HOST_PID + number, 100 * MiB) for number in range(8)]
    account = rig.account()
    grow(rig, account, 30 * MiB)
    assert outside(account) == [30 * MiB]
    assert "npu-smi lists only 8" in rig.meter.take_notes()[0]


def test_the_chip_follows_the_visible_devices(monkeypatch, tmp_path):
    rig = build_rig("stand-in npu", monkeypatch, tmp_path)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1")
    rig.select(1)
    rig.allocator.outside[1] = 5 * MiB
    assert rig.meter.backend.process_bytes(0, 0) == CONTEXT + 5 * MiB
    with pytest.raises(MemprofileError, match="no chip for npu:1"):
        rig.meter.backend.process_bytes(1, 0)


def test_a_driver_that_stops_answering_is_an_error(stand_in, monkeypatch):
    def refuse(index):
        raise MemprofileError("no answer")

    account = stand_in.account()
    grow(stand_in, account, MiB)
    monkeypatch.setattr(stand_in.allocator, "process_bytes", refuse)
    monkeypatch.setattr(stand_in.meter.backend.api, "mem_get_info", lambda index: (0, GiB))
    with pytest.raises(MemprofileError, match="no answer"):
        account.usage()


@pytest.mark.usefixtures("container")
@pytest.mark.parametrize(
    ("rows", "found"),
    [
        ([Row(HOST_PID, 3 * GiB), Row(os.getpid(), 2 * GiB)], 2 * GiB),
        ([Row(HOST_PID, 3 * GiB), Row(HOST_PID + 1, 2 * GiB, os.getpid())], 2 * GiB),
        ([Row(HOST_PID, 100 * MiB), Row(HOST_PID + 1, 2 * GiB)], 2 * GiB),
        ([Row(os.getpid(), 2 * GiB, container_pid=HOST_PID)], "does not list"),
        ([Row(HOST_PID, 3 * GiB), Row(HOST_PID + 1, 2 * GiB)], "does not list"),
        ([Row(os.getpid(), None)], "no figure"),
        ([Row(os.getpid(), 0)], "no figure"),
        ([], "does not list"),
    ],
    ids=["pid", "column", "size", "coincidence", "two fit", "withheld", "zero", "none"],
)
def test_finding_our_row_in_a_container(rows, found):
    answer = OwnRow("the tool").find(rows, reserved=GiB)
    assert answer == found if isinstance(found, int) else found in answer


def test_on_the_host_only_our_pid_will_do(monkeypatch):
    monkeypatch.setattr(own_row, "in_pid_namespace", lambda: False)
    assert OwnRow("NVML").find([Row(HOST_PID, GiB)], 0) == "NVML does not list this process"
    assert OwnRow("NVML").find([Row(os.getpid(), GiB)], 0) == GiB
