"""The native meter: exactness, threads, processes and failures."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pytest_memprofile._backends import open_meter
from pytest_memprofile._data.sizes import GiB, MiB
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.native import library as native
from pytest_memprofile._meters.sites import SiteTable
from tests.meters.rigs import charged

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@contextlib.contextmanager
def forked(work):
    """Run `work` in a child that then lives, holding the result, until the block ends."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            result = work()
            os.write(writing, repr(result if isinstance(result, int) else "ready").encode())
            signal.pause()
        finally:
            os._exit(1)
    os.close(writing)
    try:
        answer = os.read(reading, 100).decode()
        assert answer, "the child raised"
        yield answer
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(reading)


def hold(rig, size):
    with charged(rig.account()):
        return rig.allocate(size)


def test_temporaries_inside_an_operator_are_counted(cpu):
    values = torch.rand(100_000)
    with charged(cpu.account()) as account:
        median = torch.median(values)  # sorts a copy, which no dispatch mode or hook sees
    assert account.take_peak() == values.nbytes + median.nbytes
    assert account.usage().requested == median.nbytes


def test_agrees_with_torchs_profiler_on_a_forward_pass(cpu):
    layer, tokens = torch.nn.TransformerEncoderLayer(64, 4, 128), torch.rand(8, 2, 64)
    profiler = torch.profiler.profile(profile_memory=True)
    with profiler, charged(cpu.account()) as account:
        output = layer(tokens)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    level = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        level += event.nbytes()
        peak = max(peak, level)
    assert (account.usage().requested, account.take_peak()) == (level, peak)
    assert level > output.nbytes


def test_a_thread_in_its_own_scope_is_not_charged_to_a_later_one(cpu):
    first, second = cpu.account(), cpu.account()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(first.enter).result()
        with charged(second):
            kept = thread.submit(cpu.allocate, 100).result(), cpu.allocate(2000)
        thread.submit(first.exit).result()
    assert [first.usage().requested, second.usage().requested] == [t.nbytes for t in kept]


def test_host_memory_is_not_counted(cpu):
    with charged(cpu.account()) as account, native.scope(on_host=True):
        tensor = cpu.allocate(1000)
    assert account.take_peak() == cpu.meter.device_used_bytes(0) == 0
    assert native.library().mp_device_of(tensor.data_ptr()) == native.HOST
    assert native.library().mp_device_of((kept := hold(cpu, 1)).data_ptr()) == 0
    assert cpu.meter.device_used_bytes(0) == kept.nbytes


def test_sleep_frees_the_device_and_waking_needs_room(cpu):
    with charged(cpu.account()) as account, native.scope(pool=77):
        weights = cpu.allocate(GiB)
    assert native.library().mp_set_asleep(77, True)
    assert (cpu.meter.device_used_bytes(0), account.usage().requested) == (0, weights.nbytes)
    intruder = hold(cpu, GiB + 1)
    assert not native.library().mp_set_asleep(77, False)
    del intruder
    assert native.library().mp_set_asleep(77, False)
    assert cpu.meter.device_used_bytes(0) == GiB


@pytest.mark.parametrize("size", [GiB + 1, 2**62, 2**63 - 1])
def test_a_full_device_raises_torchs_error_and_counts_nothing(cpu, size):
    with charged(cpu.account()) as account:
        kept = [cpu.allocate(GiB)]
        with pytest.raises(torch.OutOfMemoryError, match="1024 MiB of 2048 MiB are free"):
            cpu.allocate(size)
        assert account.take_peak() == cpu.meter.device_used_bytes(0) == GiB
        kept.append(cpu.allocate(GiB))


def test_what_the_host_cannot_back_is_refused_unless_it_stays_untouched(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "host_memory_bytes", lambda: GiB)
    meter = open_meter(DeviceSpec("generic", 8 * GiB, ledger=str(tmp_path / "ledger")))
    with charged(meter.open_account()):
        with pytest.raises(torch.OutOfMemoryError, match="this host does not"):
            torch.empty(GiB, dtype=torch.uint8)
        assert meter.device_used_bytes(0) == 0
        with native.scope(untouched=True):
            assert torch.empty(GiB, dtype=torch.uint8)[-1] == 0


def test_processes_share_the_device_and_a_killed_one_gives_its_share_back(cpu):
    own = hold(cpu, 100 * MiB)
    with forked(lambda: hold(cpu, GiB)):
        assert cpu.meter.device_used_bytes(0) == own.nbytes + GiB
        assert cpu.meter.device_used_bytes(1) == 0
        assert native.library().mp_process_used(0) == own.nbytes
        with pytest.raises(torch.OutOfMemoryError):
            hold(cpu, GiB)
    assert hold(cpu, GiB).nbytes == GiB
    assert cpu.meter.device_used_bytes(0) == own.nbytes


def test_a_fresh_interpreter_joins_through_the_environment(tmp_path):
    spec = DeviceSpec("generic", GiB, ledger=str(tmp_path / "a ledger 内存"))
    with charged(open_meter(spec).open_account()):
        kept = torch.empty(1234, dtype=torch.uint8)
    script = (
        "from pytest_memprofile._devices.spec import spec_from_environment as spec\n"
        "from pytest_memprofile._backends import open_meter\n"
        "print(open_meter(spec()).device_used_bytes(0))"
    )
    environment = {**os.environ, **spec.environment()}
    assert (
        int(subprocess.check_output([sys.executable, "-c", script], env=environment)) == kept.nbytes
    )


def test_a_fork_inside_a_scope_neither_charges_nor_frees_the_parents_memory(cpu):
    def child():
        kept.clear()
        kept.append(cpu.allocate(7000))
        return cpu.meter.device_used_bytes(0)

    with charged(cpu.account()) as account:
        kept = [cpu.allocate(500)]
        with forked(child) as seen_by_child:
            assert int(seen_by_child) == cpu.meter.device_used_bytes(0) == 500
    assert account.usage().requested == account.take_peak() == 500


def test_a_hopeless_request_is_never_seen_by_another_process(cpu):
    def ask_for_ever():
        with charged(cpu.account()):
            while True:
                with contextlib.suppress(torch.OutOfMemoryError):
                    cpu.allocate(100 * GiB)

    with forked(lambda: ThreadPoolExecutor(1).submit(ask_for_ever)):
        assert {cpu.meter.device_used_bytes(0) for _ in range(50_000)} == {0}


def test_a_ledger_that_cannot_be_opened_is_an_error(tmp_path):
    spec = DeviceSpec("generic", GiB, ledger=str(tmp_path / "absent" / "ledger"))
    with pytest.raises(MemprofileError, match="No such file or directory; set TMPDIR"):
        open_meter(spec)
    assert open_meter(dataclasses.replace(spec, ledger=str(tmp_path / "ledger")))


def test_an_interrupt_while_a_line_is_named_reaches_the_test(cpu, monkeypatch):
    def interrupt(filename):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with contextlib.closing(cpu.account()) as account, charged(account):
        account.trace(1)
        monkeypatch.setitem(SiteTable.number_of_caller.__globals__, "can_be_a_site", interrupt)
        with pytest.raises(KeyboardInterrupt):
            [cpu.allocate(1) for _ in range(10)]


def test_torch_compile_does_not_trace_the_naming_of_lines(cpu):
    from torch._dynamo.utils import counters

    def frames_compiled(trace_from):
        def with_a_graph_break(values):
            return values.nonzero().tolist()

        torch._dynamo.reset()
        counters.clear()
        with contextlib.closing(cpu.account()) as account, charged(account):
            account.trace(trace_from)
            torch.compile(with_a_graph_break, backend="eager")(torch.ones(4))
        return counters["frames"]["total"]

    assert frames_compiled(1) == frames_compiled(None) > 0
