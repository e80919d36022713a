"""Kernels that run on NumPy give what Triton defines, and one that cannot leaves no trace."""

import numpy as np
import psutil
import pytest

pytestmark = pytest.mark.ascend

torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
tl = triton.language
LIMIT = tl.constexpr(6)


@triton.jit
def _row_of(table, group):
    return tl.cast(tl.load(table + group), tl.pointer_type(tl.int32))


@triton.jit
def divide(source, table, counts, BLOCK: tl.constexpr):
    group = tl.program_id(0)
    offsets = tl.arange(0, BLOCK)
    shifted = offsets
    shifted += group
    values = tl.load(source + shifted, mask=shifted < LIMIT, other=-1)
    result = values // 2 if ~(group > 0) else values.to(tl.int64) % 2
    tl.store(_row_of(table, group) + offsets, result, mask=offsets != 1)
    tl.atomic_add(counts + offsets % 2, 1)


@triton.jit
def sorts(target):
    offsets = tl.arange(0, 4)
    tl.store(target + offsets, 9)
    tl.store(target + offsets, tl.sort(offsets))


def run(kernel, programs, **arguments):
    from pytest_memprofile._simulation.ascend import triton_on_numpy

    plain = {name: triton_on_numpy.argument(value) for name, value in arguments.items()}
    return triton_on_numpy.run(kernel.fn, (programs, 1, 1), plain)


def test_division_masks_pointers_and_atomics_are_tritons():
    source, rows = torch.tensor([-7, -3, 5, -5, 3, -9, 99, 99]), torch.full((2, 8), 42).int()
    table, counts = torch.tensor([row.data_ptr() for row in rows]), torch.zeros(2).int()
    assert run(divide, 2, source=source, table=table, counts=counts, BLOCK=8)
    assert rows.tolist() == [[-3, 42, 2, -2, 1, -4, 0, 0], [-1, 42, -1, 1, -1, -1, -1, -1]]
    assert counts.tolist() == [8, 8]


def test_a_kernel_that_needs_more_is_undone_and_left_to_the_interpreter():
    target = torch.arange(4).flip(0)
    assert not run(sorts, 1, target=target)
    assert target.tolist() == [3, 2, 1, 0]


@triton.jit
def fills(target, value, BLOCK: tl.constexpr):
    tl.store(target + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), value)


def test_zeros_written_over_untouched_memory_cost_the_host_nothing():
    block, programs = 2**17, 256  # 256 MiB
    target = torch.from_numpy(np.zeros(block * programs, np.int64))
    before = psutil.Process().memory_info().rss
    assert run(fills, programs, target=target, value=0, BLOCK=block)
    assert psutil.Process().memory_info().rss - before < target.nbytes // 4
