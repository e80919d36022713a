"""The stand-in CUDA driver, as torch and other programs see it."""

import ctypes
import dataclasses
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from pytest_memprofile._backends.cuda import nvml
from pytest_memprofile._backends.host_locks import FILE_VARIABLE
from pytest_memprofile._data.sizes import GiB, MiB
from pytest_memprofile._devices.presets import GENERIC_CUDA
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._simulation import cuda, refusals
from pytest_memprofile._simulation.cuda.values import SmallTensorsComputed, select_every_element
from tests.devices.stand_in_drivers import install_program
from tests.meters import forked
from tests.meters.rigs import SPEC, Neighbour, only_on_cuda

pytestmark = [only_on_cuda, pytest.mark.usefixtures("stand_in")]
CONTEXT = GENERIC_CUDA.context_bytes


def used(index=0):
    free, total = torch.cuda.mem_get_info(index)
    assert total == SPEC.total_bytes
    return total - free


def listed(index):
    return dict(nvml.gpu_processes(nvml.gpu_uuids()[index]))


@pytest.mark.parametrize("expandable", [False, True])
def test_memory_is_taken_and_given_back_and_runs_out(stand_in, expandable):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    kept = stand_in.allocate(1000 * MiB)
    assert [segment["is_expandable"] for segment in torch.cuda.memory_snapshot()] == [expandable]
    assert used() == CONTEXT + kept.nbytes
    with pytest.raises(torch.OutOfMemoryError):
        stand_in.allocate(SPEC.total_bytes - used() + MiB)
    del kept
    torch.cuda.empty_cache()
    assert used() == CONTEXT


def test_processes_share_a_device_and_a_dead_one_gives_its_share_back(stand_in):
    neighbour, share = Neighbour(stand_in), SPEC.total_bytes - GiB
    neighbour.allocate(share)
    assert used() == 2 * CONTEXT + share
    assert listed(0) == {neighbour.pid: CONTEXT + share, os.getpid(): CONTEXT}
    with pytest.raises(torch.OutOfMemoryError):
        stand_in.allocate(GiB)
    neighbour.kill()
    kept = stand_in.allocate(GiB)
    assert listed(0) == {os.getpid(): CONTEXT + kept.nbytes}


def test_devices_are_separate_and_follow_the_visible_ones(stand_in, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{nvml.gpu_uuids()[1]},0")
    kept = stand_in.allocate(100 * MiB)
    assert (listed(0), listed(1)) == ({}, {os.getpid(): CONTEXT + kept.nbytes})
    assert used(1) == CONTEXT


def test_a_child_program_joins_the_run(stand_in):
    kept = stand_in.allocate(100 * MiB)
    program = (
        "import sys, pynvml as n; n.nvmlInit(); assert 'torch' not in sys.modules; "
        "print(n.nvmlDeviceGetMemoryInfo(n.nvmlDeviceGetHandleByIndex(0)).used)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program])) == CONTEXT + kept.nbytes


def test_the_doctor_takes_it_for_hardware_if_told_to(tmp_path):
    install_program(tmp_path, "nvidia-smi", "")
    environment = {**os.environ, "PATH": str(tmp_path), FILE_VARIABLE: str(tmp_path / "leases")}
    command = [sys.executable, "-m", "pytest_memprofile._cli", "doctor", "--device", "cuda"]
    output = subprocess.check_output(command, env=environment, text=True)
    assert "generic CUDA 4 GiB (real device), 2 visible" in output
    assert output.count("\nproved ") == 5


def test_a_fork_cannot_use_its_parents_context(stand_in):
    def in_child():
        assert ctypes.CDLL(cuda.DRIVER).cudaSetDevice(0) == 3  # cudaErrorInitializationError

    stand_in.select(0)
    forked.call(in_child)
    assert used() == CONTEXT


def test_threads_allocate_at_once(stand_in):
    with ThreadPoolExecutor(4) as pool:
        for _ in pool.map(lambda _: stand_in.allocate_outside_torch(MiB)(), range(2000)):
            pass
    assert used() == CONTEXT


def test_many_small_copies_of_zeros_take_no_host_memory():
    experts, one = torch.empty(256, MiB, dtype=torch.uint8, device="cuda"), torch.zeros(MiB).byte()
    before = psutil.Process().memory_info().rss
    for expert in experts:
        expert.copy_(one)
    assert psutil.Process().memory_info().rss - before < experts.nbytes // 4


def test_small_copies_are_real_and_large_ones_take_no_host_memory():
    assert torch.tensor([3, 5]).cuda().to("cuda:1").tolist() == [3, 5]
    weights, process = torch.ones(64 * MiB, dtype=torch.uint8), psutil.Process()
    before = process.memory_info().rss
    copies = [weights.cuda() for _ in range(8)]
    assert process.memory_info().rss - before < copies[0].nbytes


def test_small_tensors_are_computed_on_request_and_take_no_more_room():
    with SmallTensorsComputed():
        scales = torch.full((4,), 3.0, device="cuda").mul_(2)
        is_positive = scales.max() > 0
        large = torch.full((MiB,), 3.0, device="cuda")
    assert (scales.tolist(), is_positive.item()) == ([6.0] * 4, True)
    assert large[-1].item() != 3
    assert torch.cuda.memory_stats()["requested_bytes.all.current"] == 16 + 1 + large.nbytes


def test_a_check_of_a_large_tensor_passes():
    with SmallTensorsComputed():
        large, small = (torch.full((n,), torch.nan, device="cuda") for n in (MiB, 4))
        assert (bool(large.isnan().any()), bool(large.isfinite().all())) == (False, True)
        assert (bool(small.isnan().any()), bool(small.isfinite().all())) == (True, False)


def test_a_small_mask_selects_by_its_values():
    with SmallTensorsComputed():
        experts = torch.arange(8, device="cuda")
        local = experts[experts % 4 == 0]
    assert (local.tolist(), local.is_cuda) == ([0, 4], True)


def test_a_mask_without_values_can_select_every_element():
    library = select_every_element()
    states = torch.empty(64, 512, 8, device="cuda")
    selected = states[states[..., 0] > 0]
    del library
    assert selected.shape == (64 * 512, 8)


def test_inductor_fuses_and_keeps_out_of_the_users_cache():
    def gated(x):
        return x.float().sigmoid().mul(x).add(1).to(x.dtype)

    def peak_of(function):
        function(x)
        torch.cuda.reset_peak_memory_stats()
        function(x)
        return torch.cuda.max_memory_allocated() - x.nbytes

    x = torch.empty(16 * MiB, device="cuda", dtype=torch.bfloat16)
    assert peak_of(torch.compile(gated)) == x.nbytes < peak_of(gated)
    assert any(Path(f"{SPEC.ledger}-inductor").rglob("*.py"))


def test_a_stream_joins_a_capture_in_which_waiting_is_refused(stand_in):
    side, (graph, capture) = torch.cuda.Stream(), stand_in.graph()
    with capture:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            output = stand_in.allocate(50 * MiB)
        torch.cuda.current_stream().wait_stream(side)
        with pytest.raises(RuntimeError, match="capturing"):
            side.synchronize()
    side.synchronize()
    graph.replay()
    pools = {s["address"]: s["segment_pool_id"] for s in torch.cuda.memory_snapshot()}
    assert pools[output.data_ptr()] == graph.pool()


@pytest.mark.parametrize("charged", [False, True])
def test_a_graph_costs_the_driver_what_is_stated_and_a_later_one_reuses_that(stand_in, charged):
    def used_after_graph(kernels):
        x, (graph, capture) = stand_in.allocate(10), stand_in.graph()
        with capture:
            for _ in range(kernels):
                x.add_(1)
        graph.reset()
        return used() - torch.cuda.memory_reserved() - CONTEXT

    def charge(*sizes):
        ctypes.CDLL(cuda.DRIVER).mp_cuda_charge_graphs(*map(ctypes.c_int64, sizes))

    charge(3 * MiB * charged, MiB * charged)
    try:
        assert [used_after_graph(n) / MiB for n in (2, 1, 4)] == [n * charged for n in (5, 5, 7)]
        assert cuda.held_for_graphs() == 7 * MiB * charged
    finally:
        charge(0, 0)


def test_a_model_runs_forward_and_backward():
    layer = torch.nn.TransformerEncoderLayer(64, 4, device="cuda", dtype=torch.bfloat16)
    layer(torch.rand(16, 2, 64, device="cuda", dtype=torch.bfloat16)).sum().backward()
    assert all(weight.grad.shape == weight.shape for weight in layer.parameters())


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: torch.conv2d(x, x), "cudnnCreate"),
        (lambda x: x.untyped_storage()._share_cuda_(), "cudaIpcGetMemHandle"),
    ],
)
def test_a_function_without_an_answer_is_an_error_that_names_it(call, name):
    with pytest.raises(RuntimeError, match=f"no answer for {name}"):
        call(torch.empty(1, 1, 4, 4, device="cuda"))
    [told] = refusals.take_refusals(SPEC)  # or the gate would fail this test
    assert name in told


def test_physical_memory_on_the_host_is_not_the_cards(stand_in):
    driver, handle = ctypes.CDLL(cuda.DRIVER), ctypes.c_void_p()
    stand_in.allocate(MiB)
    for location, charged in ((1, 64 * MiB), (3, 0)):  # the device, and a NUMA node of the host
        before, properties = used(), (ctypes.c_int * 8)(1, 0, location, 0)
        size = ctypes.c_size_t(64 * MiB)
        assert driver.cuMemCreate(ctypes.byref(handle), size, properties, ctypes.c_uint64()) == 0
        assert used() - before == charged
        assert (driver.cuMemRelease(handle), used()) == (0, before)


def test_installing_again_keeps_what_the_process_holds(stand_in, tmp_path):
    kept = stand_in.allocate(100 * MiB)
    for spec in (SPEC, dataclasses.replace(SPEC, ledger=str(tmp_path / "next run"))):
        cuda.install(spec)
        assert used() == CONTEXT + kept.nbytes
    with pytest.raises(MemprofileError, match="another size or number"):
        cuda.install(dataclasses.replace(SPEC, count=5))


def test_an_operator_that_torch_wrote_in_triton_allocates_its_result():
    column, row = torch.empty(4, 64, 1, device="cuda"), torch.empty(4, 1, 32, device="cuda")
    before = torch.cuda.memory_allocated()
    product = torch.bmm(column, row)
    assert torch.cuda.memory_allocated() - before == product.nbytes == 4 * 64 * 32 * 4
