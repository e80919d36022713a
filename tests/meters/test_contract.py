"""What every meter promises.

The rigs named cuda and npu run only on that hardware. Under `--memprofile --memprofile-device`
with a device that has a stand-in driver, the only rig is that device's.
"""

import contextlib
import sys
import threading

import pytest
import torch

from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._meters.proof import prove
from tests.meters.rigs import charged


def held(*accounts):
    return [account.usage().requested for account in accounts]


def test_counts_what_is_allocated_inside_and_nothing_else(rig):
    account = rig.account()
    kept = [rig.allocate(700)]
    with charged(account):
        kept.append(rig.allocate(1001))
        assert account.reader()() == 1001
    kept.append(rig.allocate(900))
    usage = account.usage()
    assert usage.requested == account.reader()() == 1001
    assert 1001 <= usage.allocated < 1001 + 1024
    assert usage.reserved is None or usage.reserved >= usage.allocated
    kept.clear()
    assert held(account) == [0]


def test_a_peak_includes_temporaries_and_starts_again_once_taken(rig):
    with charged(rig.account()) as account:
        kept = rig.allocate(1000)
        rig.allocate(5000)
        assert account.take_peak() == 6000
        rig.allocate(2000)
    assert account.take_peak() == 3000
    assert account.take_peak() == kept.nbytes


def test_owners_have_their_own_peaks(rig):
    first, second = rig.account(), rig.account()
    with charged(first):
        kept = rig.allocate(4000)
        rig.allocate(9000)
    with charged(second):
        rig.allocate(1000)
    assert (first.take_peak(), second.take_peak()) == (kept.nbytes + 9000, 1000)


def test_scopes_nest(rig):
    outer, inner = rig.account(), rig.account()
    with charged(outer):
        kept = [rig.allocate(1)]
        with charged(inner), charged(inner):
            kept.append(rig.allocate(20))
            with charged(outer):
                kept.append(rig.allocate(300))
            kept.append(rig.allocate(4000))
        kept.append(rig.allocate(50000))
    assert held(outer, inner) == [50301, 4020]


def test_a_byte_stays_its_allocators_whoever_frees_it(rig):
    first, second = rig.account(), rig.account()
    with charged(first):
        given = [rig.allocate(3000), rig.allocate(400)]
    with charged(second):
        kept = rig.allocate(50)
        del given[0]
        assert held(second, first) == [kept.nbytes, 400]
    assert second.take_peak() == kept.nbytes


def test_a_helper_thread_works_for_the_running_owner(rig):
    kept = []
    with charged(rig.account()) as account:
        thread = threading.Thread(target=lambda: kept.append(rig.allocate(777)))
        thread.start()
        thread.join()
    assert held(account) == [777]


def test_taking_our_peak_leaves_the_engines_alone(rig):
    with charged(rig.account()) as account:
        rig.engine_reset(0)
        start = rig.engine_reads("requested", "current")
        rig.allocate(3 * MiB)
        names = ("requested", "allocated", "reserved")
        before = [rig.engine_reads(name) for name in names]
        account.take_peak()
        rig.allocate(5 * MiB // 2)
        account.take_peak()
    assert [rig.engine_reads(name) for name in names] == before
    assert before[0] == start + 3 * MiB


def test_the_engines_reset_works_and_leaves_our_peak_alone(rig):
    with charged(rig.account()) as account:
        rig.allocate(4 * MiB)
        account.take_peak()
        rig.allocate(3 * MiB)
        rig.engine_reset(0)
        rig.allocate(MiB)
        assert rig.engine_reads("requested") == rig.engine_reads("requested", "current") + MiB
        assert account.take_peak() == 3 * MiB


def test_blocks_have_addresses_serials_and_the_lines_of_traced_sizes(rig):
    def allocate(size):
        return torch.empty(size, dtype=torch.uint8, device=rig.meter.tensor_device_type)

    line = f"test_contract.py:{sys._getframe().f_lineno - 2} in allocate"
    with contextlib.closing(rig.account()) as account, charged(account):
        before_tracing = allocate(5000)
        serial = account.serial()
        account.trace(2000)
        small, large = allocate(1999), allocate(2000)
        account.trace(None)
        after_tracing = allocate(6000)
        blocks = {block.address: block for block in account.blocks()}
    tensors = before_tracing, small, large, after_tracing
    found = [blocks.pop(tensor.data_ptr()) for tensor in tensors]
    assert not blocks
    assert [block.size for block in found] == [5000, 1999, 2000, 6000]
    assert [block.serial > serial for block in found] == [False, True, True, True]
    assert [bool(block.line) for block in found] == [False, False, True, False]
    assert found[2].line.endswith(line)


def test_lists_what_was_alive_at_the_peak(rig):
    with contextlib.closing(rig.account()) as account, charged(account):
        account.trace(1000)
        kept, dropped = [rig.allocate(1000), rig.allocate(10)], rig.allocate(1500)
        account.blocks()
        rig.allocate(2000)
        rig.allocate(9000)
        del dropped
        kept.append(rig.allocate(3000))
        at_peak = account.take_peak_blocks()
        assert sorted(block.size for block in at_peak) == [1000, 1500, 9000]
        assert all("rigs.py" in block.line for block in at_peak)
        assert account.take_peak_blocks() == []


def test_knows_each_sites_largest_block_after_it_is_freed(rig):
    with contextlib.closing(rig.account()) as account, charged(account):
        account.trace(1000)
        for size in (2048, 9216, 1024):
            rig.allocate(size)
        rig.allocate(512)
        [(site, size)] = account.take_largest_blocks().items()
        assert (site.caller.filename, size) == (__file__, 9216)
        assert account.take_largest_blocks() == {}


def test_memory_on_another_device_is_kept_apart(rig):
    if rig.count < 2:
        pytest.skip("one device")
    with contextlib.closing(rig.account()) as account, charged(account):
        account.trace(1)
        assert account.elsewhere()[1] == 0
        rig.allocate(600)
        rig.select(1)
        rig.allocate(8000)
        stray = rig.allocate(70)
        rig.select(0)
        assert account.elsewhere()[1] == 8000
        assert account.take_peak() == 600
        assert [block.size for block in account.take_peak_blocks()] == [600]
        assert [(b.device_index, b.size) for b in account.blocks()] == [(1, stray.nbytes)]


def test_binding_moves_the_account_to_the_current_device(rig):
    if rig.count < 2:
        pytest.skip("one device")
    with charged(rig.meter.open_account()) as account:
        rig.select(1)
        account.bind(owns_process=False)
        kept = rig.allocate(500)
        rig.select(0)
    assert (account.device.index, held(account)) == (1, [kept.nbytes])
    assert account.elsewhere()[0] == 0


def test_the_devices_use_follows_a_large_tensor(rig):
    with charged(rig.account()) as account:
        before = rig.meter.device_used_bytes(0)
        kept = rig.allocate(200 * MiB)
        grown = rig.meter.device_used_bytes(0) - before
    assert grown == pytest.approx(kept.nbytes, abs=20 * MiB)
    assert account.device.total_bytes > before + grown


@pytest.mark.parametrize(("quick", "steps"), [(True, 1), (False, 5)])
def test_the_proof_passes_and_leaves_no_mark(rig, quick, steps):
    def seen_by_engine():
        names, fields = ("requested", "allocated", "reserved"), ("current", "peak")
        return [rig.engine_reads(name, field) for name in names for field in fields]

    with charged(rig.account()) as account:
        rig.engine_reset(0)
    before = seen_by_engine()
    assert len(prove(rig.meter, quick=quick)) == steps
    assert seen_by_engine() == before
    assert account.take_peak() == 0


def test_the_proof_keeps_an_earlier_peak(rig):
    with charged(rig.account()):
        rig.allocate(5 * MiB)
    peak = rig.engine_reads("requested")
    prove(rig.meter, quick=False)
    assert rig.engine_reads("requested") == peak >= 5 * MiB
