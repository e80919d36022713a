"""Leases between real processes, on a machine whose two NPUs are stand-ins."""

import multiprocessing
import os
import signal
import sys
import time
from types import SimpleNamespace

import pytest

from pytest_memprofile._backends import leases
from pytest_memprofile._backends.host_locks import FILE_VARIABLE, HostLocks
from pytest_memprofile._backends.leases import DeviceLeases
from pytest_memprofile._data.sizes import GiB
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from tests.devices.stand_in_drivers import install_npu_smi, install_nvml

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

NPU, VARIABLE = DeviceSpec("npu"), "ASCEND_RT_VISIBLE_DEVICES"
LONG = 30


class Holder:
    """Another pytest process, which calls what it is sent with its own leases."""

    def __init__(self, visible=None):
        context = multiprocessing.get_context("fork")
        self._pipe, far_end = context.Pipe()
        self.process = context.Process(target=self._serve, args=(far_end, visible))
        self.process.start()

    @staticmethod
    def _serve(pipe, visible):
        os.environ.update({VARIABLE: visible} if visible else {})
        own = DeviceLeases(NPU)
        while True:
            function, args = pipe.recv()
            try:
                pipe.send(function(own, *args))
            except MemprofileError as error:
                pipe.send(error)

    def begin(self, function, *args):
        self._pipe.send((function, args))

    def result(self):
        assert self._pipe.poll(2 * LONG)
        if isinstance(result := self._pipe.recv(), MemprofileError):
            raise result
        return result

    def call(self, function, *args):
        self.begin(function, *args)
        return self.result()

    def acquire(self, count, timeout=0):
        return self.call(acquire, count, timeout)

    def release(self):
        self.call(DeviceLeases.release)

    def kill(self):
        self.process.kill()
        os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)


def acquire(own, count, timeout):
    return own.acquire(count, timeout)[VARIABLE]


def initialise(own):
    sys.modules["torch_npu.npu"] = SimpleNamespace(is_initialized=lambda: True)


def wait_for_lock(name):
    deadline = time.monotonic() + LONG
    while HostLocks().holder(name) is None:
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def holder(machine, monkeypatch):
    monkeypatch.setattr(leases, "_POLL_SECONDS", 0.005)
    install_npu_smi(machine, 2)
    started = []

    def start(visible=None):
        started.append(Holder(visible))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()
        each.process.join()


def test_two_processes_never_share_and_a_third_waits(holder):
    first, second, third = holder(), holder(), holder()
    assert (first.acquire(1), second.acquire(1), first.acquire(1)) == ("0", "1", "0")
    with pytest.raises(MemprofileError, match=f"device 1 is held by pid {second.process.pid}"):
        third.acquire(1, 0.05)
    third.begin(acquire, 1, LONG)
    second.release()
    assert third.result() == "1"


def test_the_visible_devices_are_respected(holder):
    assert holder("1").acquire(1) == "1"
    with pytest.raises(MemprofileError, match="waited 0 s"):
        holder("1").acquire(1)
    with pytest.raises(MemprofileError, match="needs 2 devices and the run has 1"):
        holder("0").acquire(2)


def test_a_failed_request_for_several_holds_none(holder):
    holder().acquire(1)
    with pytest.raises(MemprofileError, match="waited"):
        holder().acquire(2, 0.05)
    assert holder().acquire(1) == "1"


def test_a_request_for_several_is_not_starved_by_single_ones(holder):
    single, several = holder(), holder()
    single.acquire(1)
    several.begin(acquire, 2, LONG)
    wait_for_lock("npu 2 chip 0 reserved")
    with pytest.raises(MemprofileError, match="waited"):
        holder().acquire(1)
    single.release()
    assert several.result() == "0,1"


def test_a_holder_that_needs_more_keeps_its_own_and_two_such_do_not_deadlock(holder):
    first, second = holder(), holder()
    second.acquire(1)
    first.acquire(1)
    first.begin(acquire, 2, LONG)
    wait_for_lock("npu 2 chip 0 staying")
    with pytest.raises(MemprofileError, match="with the most devices first"):
        second.acquire(2, LONG)
    second.release()
    assert first.result() == "0,1"  # ascending, though it held 1 first


def fork_a_sleeper(own):
    if (child := os.fork()) == 0:
        time.sleep(LONG)
        os._exit(0)
    return child


def test_a_killed_holders_lease_ends_although_its_child_lives(holder):
    first = holder()
    first.acquire(2)
    child = first.call(fork_a_sleeper)
    try:
        first.kill()
        assert holder().acquire(2) == "0,1"
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_process_that_initialised_its_device_keeps_it_and_cannot_have_more(holder):
    first = holder()
    first.acquire(1)
    first.call(initialise)
    first.release()
    assert (holder().acquire(1), first.acquire(1)) == ("1", "0")
    with pytest.raises(MemprofileError, match="already initialised 1"):
        first.acquire(2)
    with pytest.raises(MemprofileError, match="which has initialised it"):
        holder().acquire(1)


def test_nothing_is_reserved_for_a_request_that_an_initialised_holder_blocks(holder):
    first = holder()
    first.acquire(1)
    first.call(initialise)
    first.release()
    holder().begin(acquire, 2, LONG)
    single = holder()
    for _ in range(20):
        assert single.acquire(1, 1) == "1"
        single.release()


def test_a_process_initialised_before_any_lease_waits_for_its_first_device(holder):
    other, early = holder(), holder()
    other.acquire(1)
    early.call(initialise)
    with pytest.raises(MemprofileError, match="before any lease"):
        early.acquire(1)
    other.release()
    assert (early.acquire(1), early.acquire(2)) == ("0", "0,1")


def import_torch_npu(_):
    sys.modules["torch_npu.npu"] = SimpleNamespace(is_initialized=lambda: False)


def test_a_process_that_may_have_asked_cann_anything_is_not_leased_another_device(holder):
    other, early = holder(), holder()
    other.acquire(1)
    early.call(import_torch_npu)
    with pytest.raises(MemprofileError, match="before any lease"):
        early.acquire(1)


def test_nested_runs_borrow_their_parents_devices_and_queue_for_them(holder):
    own = DeviceLeases(NPU)
    visible = own.acquire(2, 0)[VARIABLE]
    try:
        assert (holder(visible).acquire(1), holder(visible).acquire(1)) == ("0", "1")
        with pytest.raises(MemprofileError, match="waited"):
            holder(visible).acquire(1)
    finally:
        own.release()


def run_inside(own):
    inner = DeviceLeases(NPU)
    environment = inner.acquire(2, 0)
    inner.release()
    return environment[VARIABLE]


def test_a_run_inside_the_same_process_does_not_end_the_outer_lease(holder):
    outer = holder()
    outer.acquire(2)
    assert outer.call(run_inside) == "0,1"
    with pytest.raises(MemprofileError, match="waited"):
        holder().acquire(1)


def use_devices(own, folder, seed):
    for turn in range(25):
        devices = acquire(own, 1 + (seed + turn) % 2, LONG).split(",")
        for device in devices:
            (folder / f"in use {device}").touch(exist_ok=False)
        time.sleep(0.001)
        for device in devices:
            (folder / f"in use {device}").unlink()
        own.release()
    return "finished"


def test_many_mixed_requests_never_overlap_and_all_finish(holder, tmp_path):
    holders = [holder() for _ in range(5)]
    for seed, each in enumerate(holders):
        each.begin(use_devices, tmp_path, seed)
    assert [each.result() for each in holders] == ["finished"] * 5


def test_gpus_keep_the_names_that_the_user_gave_them(machine, monkeypatch):
    install_nvml(monkeypatch, 3)
    monkeypatch.delitem(sys.modules, "torch.cuda", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-u2,GPU-u0")
    own = DeviceLeases(DeviceSpec("cuda"))
    assert (own.visible_count, own.acquire(1, 0)) == (2, {"CUDA_VISIBLE_DEVICES": "GPU-u2"})
    own.release()


def test_virtual_devices_need_no_lease():
    own = DeviceLeases(DeviceSpec("generic", GiB, 2))
    assert (own.visible_count, own.acquire(2, 0)) == (2, {})
    own.release()
    with pytest.raises(MemprofileError, match="virtual:4GiBx3"):
        own.acquire(3, 0)
    with pytest.raises(MemprofileError, match="1 or more"):
        own.acquire(0, 0)


def test_the_file_is_for_all_users_and_a_link_is_not_followed(holder, machine, monkeypatch):
    DeviceLeases(NPU)
    assert (machine / "leases").stat().st_mode & 0o777 == 0o666
    (machine / "link").symlink_to(machine / "leases")
    monkeypatch.setenv(FILE_VARIABLE, str(machine / "link"))
    with pytest.raises(MemprofileError, match=f"set {FILE_VARIABLE}"):
        DeviceLeases(NPU)
