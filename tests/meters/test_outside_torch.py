"""Memory outside torch's allocator, on a stand-in driver."""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from pytest_memprofile._backends.cuda import nvml
from pytest_memprofile._backends.npu import npu_smi
from pytest_memprofile._backends.npu.allocator import NpuAllocator
from pytest_memprofile._data.sizes import GiB, MiB
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters import first_use
from pytest_memprofile._meters.accelerator import own_row
from pytest_memprofile._meters.accelerator.own_row import OwnRow, Row
from tests.devices.stand_in_drivers import npu_smi_text
from tests.meters.rigs import Neighbour, charged, count_calls, only_on_cuda

HOST_PID = 5_000_000  # beyond any real pid


@pytest.fixture
def container(monkeypatch):
    monkeypatch.setattr(own_row, "in_pid_namespace", lambda: True)


@pytest.fixture
def host_pids(container, monkeypatch):
    real = nvml.gpu_processes
    monkeypatch.setattr(
        nvml, "gpu_processes", lambda gpu: [(HOST_PID + pid, size) for pid, size in real(gpu)]
    )


def outside(*accounts):
    return [account.usage().outside_torch for account in accounts]


def about(*sizes):
    return pytest.approx(list(sizes), abs=MiB)  # npu-smi counts in MiB


def grow(rig, account, size):
    with charged(account):
        return rig.allocate_outside_torch(size)


def test_the_context_goes_to_the_engine_that_started_the_device(stand_in):
    with charged(stand_in.meter.open_account()) as first:
        stand_in.select(0)
        first.bind()
        context = stand_in.meter.device_used_bytes(0)
        kept = stand_in.allocate(GiB - 512)
    assert context > 4 * MiB
    assert outside(first, stand_in.account()) == about(context, 0)
    assert first.usage().requested == kept.nbytes
    assert stand_in.meter.take_notes() == []


@pytest.mark.parametrize("owns_process", [None, False, True])
@pytest.mark.parametrize("early", [False, True])
def test_any_other_context_is_only_that_of_the_processs_owner(stand_in, early, owns_process):
    if early:
        stand_in.select(0)
    account = stand_in.account(owns_process)
    context = stand_in.meter.device_used_bytes(0) - stand_in.api.memory_reserved(0)
    assert outside(account) == about(context if owns_process else 0)


def test_growth_goes_to_the_owner_in_whose_turn_it_came(stand_in):
    first, second = stand_in.account(), stand_in.account()
    free = grow(stand_in, first, 40 * MiB)
    grow(stand_in, second, 8 * MiB)
    stand_in.allocate_outside_torch(100 * MiB)
    assert outside(first, second) == about(40 * MiB, 8 * MiB)
    with charged(first):
        free()
    assert outside(first, second) == about(0, 8 * MiB)


@pytest.mark.parametrize("index", [0, 1])
def test_another_thread_can_ask_and_makes_no_context_elsewhere(stand_in, index):
    stand_in.select(index)
    account = stand_in.account()
    grow(stand_in, account, 40 * MiB)
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(outside, account).result() == about(40 * MiB)
    assert isinstance(stand_in.meter.allocator.process_bytes(1 - index, 0), str)  # not listed there


def test_a_context_on_another_device_is_the_processs_owners(stand_in):
    first_use.watch()
    stand_in.api.current_stream()
    stand_in.api.synchronize()
    stand_in.select(1)
    account = stand_in.account(owns_process=True)
    assert account.elsewhere()[0] == stand_in.meter.allocator.process_bytes(0, 0) > 0
    assert first_use.lines[0].endswith("in test_a_context_on_another_device_is_the_processs_owners")
    assert stand_in.account(owns_process=False).elsewhere() == {0: 0}


def test_a_process_that_keeps_to_its_device_has_nothing_elsewhere(stand_in):
    stand_in.select(1)
    assert stand_in.account(owns_process=True).elsewhere() == {0: 0}


def test_growth_between_turns_is_the_processs_owners(stand_in):
    account = stand_in.account(owns_process=True)
    (context,) = outside(account)
    stand_in.allocate_outside_torch(GiB)  # as a KV cache that is mapped after warm-up
    assert outside(account) == about(context + GiB)


@pytest.mark.parametrize("owns_process", [False, True])
def test_a_leak_in_every_step_is_counted_and_can_be_sampled(stand_in, monkeypatch, owns_process):
    account = stand_in.account(owns_process)
    (before,) = outside(account)
    asked = count_calls(monkeypatch, stand_in.meter.allocator, "process_bytes")
    samples = []
    for _ in range(50):
        with charged(account):
            samples.append(account.read_outside_torch())
            stand_in.allocate(30 * MiB)
            stand_in.allocate_outside_torch(4 * MiB)
    assert [sample - samples[0] for sample in samples] == [4 * MiB * n for n in range(50)]
    assert asked == []
    assert outside(account) == about(before + 200 * MiB)


@pytest.mark.parametrize("owns_process", [False, True])
@pytest.mark.parametrize("grows", [True, False])
@pytest.mark.parametrize("during_turn", [True, False])
def test_a_neighbours_change_is_not_ours(stand_in, grows, during_turn, owns_process):
    neighbour = Neighbour(stand_in)
    neighbour.allocate(200 * MiB)
    change = (lambda: neighbour.allocate(200 * MiB)) if grows else neighbour.free_last
    account = stand_in.account(owns_process)
    (before,) = outside(account)
    with charged(account):
        stand_in.allocate_outside_torch(40 * MiB)
        if during_turn:
            change()
    if not during_turn:
        change()
    assert outside(account) == about(before + 40 * MiB)
    neighbour.kill()


@only_on_cuda
def test_sleep_unmaps_what_torch_still_counts(stand_in):
    with charged(stand_in.account(owns_process=True)) as account:
        awake = account.usage().on_device
        weights = stand_in.allocate(GiB)
        place = ctypes.c_void_p(weights.data_ptr()), ctypes.c_size_t(GiB)
        ctypes.CDLL("libcuda.so.1").cuMemUnmap(*place)
    usage = account.usage()
    assert (usage.outside_torch, usage.requested) == (0, GiB)
    assert usage.on_device == awake == stand_in.meter.device_used_bytes(0)


def test_a_tensor_made_while_the_driver_answers_is_not_outside_torch(stand_in, monkeypatch):
    def answer_after_an_allocation(*args, real=stand_in.meter.allocator.process_bytes):
        kept.append(stand_in.allocate(300 * MiB))
        return real(*args)

    kept = []
    monkeypatch.setattr(stand_in.meter.allocator, "process_bytes", answer_after_an_allocation)
    with charged(stand_in.account(owns_process=True)) as account:
        found = outside(account)
    assert found == about(stand_in.meter.device_used_bytes(0) - stand_in.api.memory_reserved(0))
    assert len(kept) == 2


def test_the_driver_is_asked_only_if_free_memory_moved(stand_in, monkeypatch):
    account = stand_in.account()
    asked = count_calls(monkeypatch, stand_in.meter.allocator, "process_bytes")
    outside(account, account)
    assert len(asked) == 0
    grow(stand_in, account, 2 * MiB)
    outside(account, account)
    assert len(asked) == 1


@only_on_cuda
@pytest.mark.usefixtures("host_pids")
def test_among_host_pids_ours_is_the_newcomer(stand_in):
    neighbour = Neighbour(stand_in)
    account = stand_in.account(owns_process=True)
    context = stand_in.meter.device_used_bytes(0) // 2
    neighbour.allocate(GiB)
    grow(stand_in, account, 9 * MiB)
    assert outside(account) == [context + 9 * MiB]
    assert stand_in.meter.take_notes() == []
    neighbour.kill()


def assert_measured_by_free_memory(rig, neighbour, why):
    account = rig.account(owns_process=True)
    for _ in range(20):
        grow(rig, account, MiB)
        neighbour.allocate(10 * MiB)
    assert outside(account) == [20 * MiB]
    (note,) = rig.meter.take_notes()
    assert why in note
    neighbour.kill()


@only_on_cuda
@pytest.mark.usefixtures("host_pids")
def test_a_process_that_cannot_be_found_is_measured_by_free_memory_and_says_so(stand_in):
    neighbour = Neighbour(stand_in)
    stand_in.select(0)
    assert_measured_by_free_memory(stand_in, neighbour, "under a pid that this container knows")


def refuse_the_process_list(monkeypatch, error):
    import pynvml

    def refuse(gpu):
        raise pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{error}"))

    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", refuse)


@only_on_cuda
@pytest.mark.usefixtures("container")
@pytest.mark.parametrize("error", ["NOT_SUPPORTED", "NO_PERMISSION"])
def test_so_is_one_on_a_gpu_without_a_process_list(stand_in, monkeypatch, error):
    refuse_the_process_list(monkeypatch, error)
    assert_measured_by_free_memory(stand_in, Neighbour(stand_in), "does not list the processes")


@only_on_cuda
def test_a_driver_that_stops_answering_is_an_error(stand_in, monkeypatch):
    account = stand_in.account()
    grow(stand_in, account, MiB)
    refuse_the_process_list(monkeypatch, "GPU_IS_LOST")
    with pytest.raises(MemprofileError, match="driver does not answer"):
        account.usage()


def reading_npu_smi(monkeypatch, chips):
    """An allocator that can only read this table, for which it needs nothing of torch_npu."""
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=None, _C=None))
    monkeypatch.setattr(npu_smi, "read_npu_smi", lambda: npu_smi.parse_listing(npu_smi_text(chips)))
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    return NpuAllocator(DeviceSpec("npu"))


def test_a_truncated_list_is_reported(monkeypatch):
    rows = [(HOST_PID + number, 100) for number in range(8)]
    allocator = reading_npu_smi(monkeypatch, [[*rows, (os.getpid(), 30)]])
    assert "npu-smi lists only 8" in allocator.process_bytes(0, 0)


def test_the_chip_follows_the_visible_devices(monkeypatch):
    allocator = reading_npu_smi(monkeypatch, [[(os.getpid(), 3)], [(os.getpid(), 5)]])
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1")
    assert allocator.process_bytes(0, 0) == 5 * MiB
    with pytest.raises(MemprofileError, match="no chip for npu:1"):
        allocator.process_bytes(1, 0)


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
