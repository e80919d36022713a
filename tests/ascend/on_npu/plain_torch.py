"""Plain `torch.npu` code. test_driver.py runs it under the gate, computed and in a dry run."""

import ctypes
import os
import subprocess
import sys
import textwrap
import threading

import psutil
import pytest
import torch
import torch_npu
import triton
import triton.language as tl
from torch.testing import assert_close

from pytest_memprofile import MemprofileError
from pytest_memprofile._backends.npu.npu_smi import read_npu_smi
from pytest_memprofile._data.sizes import GiB, MiB
from pytest_memprofile._devices.spec import active_spec
from pytest_memprofile._simulation.refusals import take_refusals

computed = pytest.mark.skipif(active_spec().dry_run, reason="needs values")
dry_run = pytest.mark.skipif(not active_spec().dry_run, reason="is about the dry run")


def python(source, *args, **options):
    return subprocess.Popen([sys.executable, "-c", textwrap.dedent(source), *args], **options)


def test_small_tensors_have_their_values_in_any_thread():
    def work(x):
        y = (x + 1).t().contiguous()
        y[1].mul_(2)
        y.add_(y)
        y[y[:, 0] > 4] = x[:, :2]
        return y, x[x > 2], x.nonzero(), x.cumsum(1), x.half().argmax(), x.unique(), x / 2

    host, results = torch.arange(6).reshape(2, 3), []
    thread = threading.Thread(target=lambda: results.extend(work(host.npu())))
    thread.start()
    thread.join()
    assert_close([result.cpu() for result in results], list(work(host)))
    assert not torch.equal(host.npu(), host.npu() + 1)


@computed
def test_a_model_computes_what_it_does_on_the_cpu_and_so_do_its_gradients():
    model = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True).eval()
    x = torch.randn(4, 96, 64)
    (expected := model(x)).square().sum().backward()
    gradient = model.linear1.weight.grad.clone()
    model.zero_grad()
    (result := model.npu()(x.npu())).square().sum().backward()
    assert_close(result.cpu(), expected, atol=1e-4, rtol=1e-4)
    assert_close(model.linear1.weight.grad.cpu(), gradient, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: torch.nn.functional.one_hot(x.long(), 5),
        lambda x: x.argsort(stable=True),
        lambda x: x.clone().fill_diagonal_(9),
        torch.linalg.inv,  # which torch_npu itself leaves to the CPU
    ],
)
def test_operators_that_torch_npu_routes_another_way_have_their_values(work):
    x = torch.tensor([[4.0, 1], [2, 3]])
    assert_close(work(x.npu()).cpu(), work(x))


def test_a_seed_repeats_and_leaves_the_cpus_generator_alone():
    def draw():
        generator = torch.Generator("npu").manual_seed(3)
        return [torch.rand(4, device="npu", generator=generator).tolist() for _ in range(2)]

    state = torch.get_rng_state()
    first, second = draw()
    assert [first, second] == draw()
    assert first != second
    assert torch.equal(state, torch.get_rng_state())


@dry_run
def test_what_is_not_computed_reads_as_zeros():
    torch.full((4,), 7, device="npu")  # its block is used again below
    assert torch.ones(4, MiB, device="npu").argmax(1).tolist() == [0] * 4


def test_zeros_cost_the_host_nothing():
    torch.npu.init()
    before = psutil.Process().memory_info().rss
    zeros = torch.zeros(GiB, dtype=torch.int8, device="npu")
    assert zeros[-3:].tolist() == [0, 0, 0]
    assert psutil.Process().memory_info().rss - before < 64 * MiB


def test_running_out_is_torch_npus_own_error():
    with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
        torch.empty(3 * GiB, dtype=torch.int8, device="npu")


def test_a_format_cast_takes_its_padding():
    torch.npu.config.allow_internal_format = True
    cast = torch_npu.npu_format_cast(torch.ones(17, 33, device="npu").half(), 29)
    assert cast.untyped_storage().nbytes() == 32 * 48 * 2
    assert cast.cpu().sum() == 17 * 33


def test_processes_share_a_device_and_a_dead_one_gives_its_share_back():
    source = """
        import sys, torch
        kept = torch.empty(2**30, dtype=torch.int8, device="npu:1")
        print(flush=True)
        sys.stdin.read()
    """
    free = torch.npu.mem_get_info(1)[0]
    with python(source, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert free - torch.npu.mem_get_info(1)[0] >= GiB
        (row,) = (p for p in read_npu_smi().processes if p.pid == child.pid and p.used_bytes >= GiB)
        assert row.card == 1
        child.kill()
    assert torch.npu.mem_get_info(1)[0] == free


def test_visible_devices_are_renumbered():
    source = """
        import torch
        from pytest_memprofile._backends.npu.npu_smi import read_npu_smi
        import os
        torch.ones(1, device="npu:0")
        cards = [p.card for p in read_npu_smi().processes if p.pid == os.getpid()]
        assert (torch.npu.device_count(), cards) == (1, [1])
    """
    assert python(source, env=os.environ | {"ASCEND_RT_VISIBLE_DEVICES": "1"}).wait() == 0


def test_the_visible_devices_are_read_at_the_first_call():
    source = """
        import os, torch
        from pytest_memprofile._backends.npu.npu_smi import read_npu_smi
        assert torch.npu.is_available()
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1"
        torch.ones(1, device="npu:0")
        assert [p.card for p in read_npu_smi().processes if p.pid == os.getpid()] == [0]
    """
    assert python(source).wait() == 0


def test_physical_memory_is_freed_only_once_it_is_unmapped():
    torch.ones(1, device="npu")
    driver, size = ctypes.CDLL("libascendcl.so"), ctypes.c_size_t(64 * MiB)
    handle, address = ctypes.c_void_p(), ctypes.c_void_p()
    on_device_0 = (ctypes.c_int * 5)(0, 0, 0, 0, 1)
    free = torch.npu.mem_get_info()[0]
    driver.aclrtReserveMemAddress(ctypes.byref(address), size, 0, None, 0)
    driver.aclrtMallocPhysical(ctypes.byref(handle), size, on_device_0, 0)
    driver.aclrtMapMem(address, size, 0, handle, 0)
    driver.aclrtFreePhysical(handle)
    assert torch.npu.mem_get_info()[0] == free - size.value
    driver.aclrtUnmapMem(address)
    assert torch.npu.mem_get_info()[0] == free


@computed
def test_a_graph_runs_at_each_replay_and_not_at_its_capture():
    x, graph = torch.ones(3, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        x.mul_(2)
        y = x + 1
    assert x.tolist() == [1, 1, 1]
    graph.replay()
    graph.replay()
    assert y.tolist() == [5, 5, 5]


@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, mask=at < count)
    tl.store(target + at, x + x, mask=at < count)


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16])
def test_a_triton_kernel_works_on_device_memory(dtype):
    x = torch.arange(10, device="npu").to(dtype)
    y = torch.empty_like(x)
    double[(4,)](x, y, 10, BLOCK=3)
    assert y.tolist() == list(range(0, 20, 2))


@computed
def test_an_operator_of_vllm_ascends_extension_has_its_values():
    pytest.importorskip("vllm_ascend.vllm_ascend_C")
    x = torch.full((2, 8), 3.0, device="npu")
    normed, _, total = torch.ops._C_ascend.npu_add_rms_norm_bias(x, x, x[0], None, 0.0)
    assert (normed.unique().tolist(), total.unique().tolist()) == ([3], [6])


@computed
def test_an_operator_with_no_plain_form_is_named():
    with pytest.raises(MemprofileError, match=r"npu::npu_dynamic_quant; add --memprofile-dry-run"):
        torch_npu.npu_dynamic_quant(torch.ones(4, 32, device="npu").half())
    assert "npu_dynamic_quant" in take_refusals(active_spec())[0]


def test_a_driver_function_with_no_answer_is_named():
    assert ctypes.CDLL("libascendcl.so").aclrtIpcMemSetImportPid() != 0
    assert "aclrtIpcMemSetImportPid" in take_refusals(active_spec())[0]


@computed
def test_sharing_a_tensor_is_refused_where_its_values_matter():
    with pytest.raises(RuntimeError):
        torch.ones(4, device="npu").untyped_storage()._share_npu_()
    assert "memory that processes share" in take_refusals(active_spec())[0]


def test_collectives_carry_values_and_take_their_buffers(tmp_path):
    source = """
        import sys, torch, torch.distributed as dist
        rank = int(sys.argv[1])
        torch.npu.set_device(rank)
        dist.init_process_group("hccl", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        for dtype in (torch.float16, torch.bfloat16, torch.int64):
            x = torch.tensor([1.5, -300, 1e-6], device="npu").to(dtype) * (rank + 1)
            parts = [torch.empty_like(x) for _ in range(2)]
            dist.all_gather(parts, x)
            dist.all_reduce(x)
            assert parts[0][1] == -300 and torch.equal(x, parts[0] + parts[1]), x
        x = torch.tensor([rank, rank + 10], device="npu")
        dist.all_to_all_single(swapped := torch.empty_like(x), x)
        assert swapped.tolist() == [10 * rank, 10 * rank + 1]
        dist.broadcast(x, 1)
        assert x.tolist() == [1, 11]
        free, total = torch.npu.mem_get_info()
        assert total - free - torch.npu.memory_reserved() > 400 * 2**20
    """
    ranks = [python(source, str(rank), tmp_path / "store") for rank in range(2)]
    assert [rank.wait(120) for rank in ranks] == [0, 0]


def test_a_conjugate_is_read_as_one():
    value = torch.tensor([1 + 2j]).npu()
    assert (value * value.conj()).cpu().tolist() == [5]


def test_free_memory_can_be_a_processs_first_question():
    child = python("import torch; free, total = torch.npu.mem_get_info(); assert 0 < free < total")
    assert child.wait() == 0
