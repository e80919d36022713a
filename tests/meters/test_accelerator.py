"""The NPU and CUDA meters' own logic, against a stand-in allocator."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pytest_memprofile._data.sizes import GiB, MiB
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.accelerator import history
from pytest_memprofile._meters.accelerator.backend import NpuBackend
from pytest_memprofile._meters.accelerator.books import STEADY_AFTER_TURNS
from pytest_memprofile._meters.proof import prove
from tests.meters.rigs import build_rig, charged
from tests.meters.stand_in_allocator import SEGMENT


def make_steady(rig, account):
    for _ in range(STEADY_AFTER_TURNS + 1):
        with charged(account):
            rig.allocate(10)


def test_nothing_but_bind_initialises_the_device(stand_in):
    with charged(stand_in.meter.open_account()) as account:
        account.trace(1)
        assert account.reader()() == account.take_peak() == account.usage().requested == 0
        assert account.blocks() == account.take_peak_blocks() == []
        assert account.device.model.startswith("unbound")
        with pytest.raises(MemprofileError, match="never initialised"):
            stand_in.meter.device_used_bytes(0)
        assert not stand_in.allocator.initialised
        stand_in.select(1)
        account.bind()
        kept = stand_in.allocate(5)
        account.usage()
    assert stand_in.allocator.contexts == {1}
    assert [(block.size, bool(block.line)) for block in account.blocks()] == [(kept.nbytes, True)]
    assert account.device.label.endswith("8 GiB (real device)")


def test_a_lone_worker_takes_no_snapshot_and_asks_no_driver_for_each_step(stand_in):
    account = stand_in.account()
    with charged(account):
        weights = stand_in.allocate(GiB)
    make_steady(stand_in, account)
    before = stand_in.allocator.snapshots, stand_in.driver.calls
    for step in range(1, 100):
        with charged(account):
            stand_in.allocate(5000)
            output = stand_in.allocate(step)
        assert account.reader()() == weights.nbytes + step
        del output
        assert account.take_peak() == weights.nbytes + 5000
    assert (stand_in.allocator.snapshots, stand_in.driver.calls) == before


def test_two_engines_taking_turns_never_ask_the_driver(stand_in):
    accounts = stand_in.account(), stand_in.account()
    before = stand_in.driver.calls
    for step in range(20):
        stand_in.allocator.neighbours[0] += MiB
        with charged(accounts[step % 2]):
            stand_in.allocate(100)
    assert stand_in.driver.calls == before


@pytest.mark.parametrize(("own", "other"), [(3 * MiB, 5 * MiB), (5 * MiB, 3 * MiB), (MiB, MiB)])
def test_what_is_allocated_just_after_a_steady_turn_is_not_the_owners(stand_in, own, other):
    account = stand_in.account()
    make_steady(stand_in, account)
    with charged(account):
        kept = [stand_in.allocate(own)]
    kept.append(stand_in.allocate(other))
    assert account.usage().requested == own
    guesses = [note for note in stand_in.meter.take_notes() if "shared out by size" in note]
    assert bool(guesses) == (own == other)


def test_an_owner_that_only_lost_blocks_gains_none_from_the_gap(stand_in):
    with charged(stand_in.account()) as account:
        own = [stand_in.allocate(500), stand_in.allocate(9000)]
    del own[0]
    assert account.take_peak() == 9500
    own.clear()
    strangers = [stand_in.allocate(4000), stand_in.allocate(3000)]
    assert account.usage().requested == 0
    assert stand_in.engine_reads("requested", "current") == sum(t.nbytes for t in strangers)


def test_a_gap_is_noticed_although_the_running_totals_were_reset(stand_in):
    account = stand_in.account()
    make_steady(stand_in, account)
    stand_in.allocator.reset_accumulated(0)
    kept = stand_in.allocate(4000)
    assert account.usage().requested == 0
    del kept
    assert account.usage().requested == 0


def test_freeing_a_strangers_memory_does_not_hide_what_the_owner_holds(stand_in):
    garbage = stand_in.allocate(GiB)
    with charged(stand_in.account()) as account:
        del garbage
        weights = stand_in.allocate(100 * MiB)
        assert account.take_peak() == weights.nbytes
    assert stand_in.meter.take_notes() == [
        "1 GiB that the instance did not own was freed while it ran, "
        "so its peak may read low by up to that much"
    ]
    assert stand_in.meter.take_notes() == []


def test_history_tells_a_reused_address_from_the_block_that_had_it(stand_in):
    first, second = stand_in.account(), stand_in.account()
    with charged(first):
        given = stand_in.allocate(1000)
    address = given.data_ptr()
    second.trace(MiB)
    with charged(second):
        del given
        kept = stand_in.allocate(1000)
    assert kept.data_ptr() == address
    assert (first.usage().requested, second.usage().requested) == (0, 1000)


def test_a_block_that_waits_for_a_stream_is_still_requested(stand_in):
    with charged(stand_in.account()) as account:
        stand_in.allocate(1000).record_stream()
    assert (account.usage().requested, account.usage().allocated) == (1000, 0)
    stand_in.allocator.finish_streams()
    assert account.usage().requested == 0


def test_fragmentation_is_the_owners_cache_and_not_a_strangers(stand_in):
    stand_in.allocate(GiB)
    with charged(stand_in.account()) as account:
        stand_in.allocate(2 * SEGMENT - 1024)
        stand_in.allocate(5 * SEGMENT - 1024)
        assert account.take_fragmentation() == pytest.approx(2 * SEGMENT, abs=1024)
        assert account.usage().reserved == 7 * SEGMENT
    stand_in.allocator.empty_cache()
    assert account.usage().reserved == 0


def test_every_reader_of_torch_keeps_its_peak(monkeypatch, tmp_path):
    rig = build_rig("stand-in cuda", monkeypatch, tmp_path)
    with charged(rig.account()) as account:
        rig.allocate(4 * MiB)
        account.take_peak()
        assert rig.allocator.memory_stats(0)["allocated_bytes"]["all"]["peak"] == 0
        assert torch.cuda.max_memory_allocated(0) == 4 * MiB
        assert torch.cuda.memory_stats(0)["allocation.large_pool.peak"] == 1
        assert torch.accelerator.max_memory_allocated(0) == 4 * MiB
        rig.allocate(MiB)
        torch.accelerator.reset_peak_memory_stats(0)
        assert torch.cuda.max_memory_allocated(0) == 0
        assert account.take_peak() == MiB


def record_history(rig, enabled):
    rig.meter.backend.api.memory._record_memory_history(enabled)


@pytest.mark.parametrize("user_first", [True, False])
def test_a_users_history_is_neither_wiped_nor_stopped(stand_in, user_first):
    account = stand_in.account()
    steps = [lambda: record_history(stand_in, "all"), lambda: account.trace(1)]
    for step in steps if user_first else reversed(steps):
        step()
    with charged(account):
        kept = stand_in.allocate(123)
    assert "rigs.py" in account.blocks()[0].line
    account.close()
    assert stand_in.allocator.recording
    assert [event["size"] for event in stand_in.allocator.traces[0]] == [kept.nbytes]


def test_history_runs_only_while_someone_traces(stand_in):
    first, second = stand_in.account(), stand_in.account()
    first.trace(1)
    second.trace(1)
    first.close()
    assert stand_in.allocator.recording
    second.close()
    assert not stand_in.allocator.recording


def test_a_peak_that_the_history_no_longer_reaches_is_not_explained(stand_in, monkeypatch):
    monkeypatch.setattr(history, "EVENTS_KEPT", 10)
    with charged(stand_in.account()) as account:
        account.trace(1)
        stand_in.allocate(9000)
        for _ in range(10):
            stand_in.allocate(10)
        assert (account.take_peak(), account.take_peak_blocks()) == (9000, [])


def test_an_operators_workspace_in_the_history_is_no_allocation(stand_in):
    with charged(stand_in.account()) as account:
        account.trace(1)
        for action in ("workspace_snapshot", "segment_alloc", "alloc"):
            stand_in.allocator.traces[0].append({"action": action, "addr": 64, "size": GiB})
        stand_in.allocate(500)
        assert [block.size for block in account.take_peak_blocks()] == [500]


def test_owners_in_two_threads_at_once_are_reported(stand_in):
    first, second = stand_in.account(), stand_in.account()
    with ThreadPoolExecutor(1) as pool, charged(first):
        pool.submit(first.enter).result()
        pool.submit(first.exit).result()
        assert stand_in.meter.take_notes() == []
        pool.submit(second.enter).result()
        pool.submit(second.exit).result()
        kept = stand_in.allocate(40)
    assert "ran at once" in stand_in.meter.take_notes()[0]
    assert first.usage().requested == kept.nbytes


def test_what_is_allocated_just_before_a_snapshot_is_counted_once(stand_in, monkeypatch):
    def snapshot_after_a_helpers_allocation():
        kept.append(stand_in.allocate(700))
        return stand_in.allocator.snapshot()

    with charged(stand_in.account()) as account:
        kept = [stand_in.allocate(50)]
        with monkeypatch.context() as patch:
            patch.setattr(stand_in.meter.backend, "snapshot", snapshot_after_a_helpers_allocation)
            account.blocks()
        assert account.reader()() == account.take_peak() == 750


def test_another_thread_reads_a_running_owners_peak_without_resetting_the_counter(stand_in):
    with ThreadPoolExecutor(1) as onlooker, charged(stand_in.account()) as account:
        stand_in.allocate(900)
        assert onlooker.submit(account.take_peak).result() == 900
        assert stand_in.allocator.memory_stats(0)["requested_bytes"]["all"]["peak"] == 900


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_outside_its_parents_scope(stand_in):
    with charged(stand_in.meter.open_account()) as parent:
        if (child := os.fork()) == 0:
            try:
                stand_in.account()
                kept = stand_in.allocate(100)
                os._exit(0 if kept and parent.usage().requested == 0 else 1)
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("field", "complaint"), [("current", "read an allocation as 0"), ("peak", "read the peak as")]
)
def test_the_proof_fails_where_the_statistics_are_wrong(stand_in, monkeypatch, field, complaint):
    count = stand_in.allocator._count

    def count_wrongly(index, **changes):
        count(index, **changes)
        stand_in.allocator._statistics[index]["requested_bytes"]["all"][field] = 0

    monkeypatch.setattr(stand_in.allocator, "_count", count_wrongly)
    with pytest.raises(MemprofileError, match=complaint):
        prove(stand_in.meter, quick=True)


def test_the_full_proof_fails_where_free_memory_does_not_move(stand_in, monkeypatch):
    stand_in.select(0)
    monkeypatch.setattr(stand_in.meter.backend.api, "mem_get_info", lambda index: (GiB, 2 * GiB))
    with pytest.raises(MemprofileError, match="grow by 0 B for 256 MiB"):
        prove(stand_in.meter, quick=False)


def test_an_allocator_without_snapshots_is_an_error(stand_in, monkeypatch):
    def refuse():
        raise RuntimeError("cudaMallocAsync does not yet support snapshot")

    monkeypatch.setattr(stand_in.meter.backend.api.memory, "_snapshot", refuse)
    with pytest.raises(MemprofileError, match="cannot list its blocks"):
        prove(stand_in.meter, quick=True)


def test_a_missing_torch_npu_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(MemprofileError, match="cannot import torch_npu"):
        NpuBackend(DeviceSpec("npu"))
