import psutil
import pytest
import torch
from torch.nn import functional

from pytest_memprofile._data.sizes import GiB, MiB
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.native import library as native
from pytest_memprofile._simulation.generic.dry_run import is_shapes_only, shapes_only
from pytest_memprofile._simulation.host_guard import LIMIT_VARIABLE

pytestmark = pytest.mark.usefixtures("account")


def resident():
    return psutil.Process().memory_info().rss


@pytest.fixture(params=[torch.enable_grad, torch.inference_mode])
def any_grad_mode(request):
    with request.param():
        yield


@torch.library.custom_op("memprofile_test::fill", mutates_args=["target"])
def fill_in_python(target: torch.Tensor) -> None:
    target.copy_(torch.ones_like(target))


WRITES = {
    "zeros": lambda t: torch.zeros_like(t),
    "fill": lambda t: t.fill_(1),
    "clone": lambda t: t.clone(),
    "convert": lambda t: t.to(torch.float64),
    "out": lambda t: torch.add(t, t, out=t),
    "empty out": lambda t: torch.add(t, t, out=t.new_empty(0)),
    "index put": lambda t: t.__setitem__(torch.arange(len(t)), 1),
    "mask": lambda t: t[torch.ones(len(t), dtype=torch.bool)],
    "reshape that copies": lambda t: t.t().reshape(-1),
    "foreach": lambda t: torch._foreach_add_([t], 1)[0],
    "custom operator": fill_in_python,
}


@pytest.mark.usefixtures("any_grad_mode")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize("write", WRITES)
def test_a_large_tensor_takes_device_memory_and_no_host_memory(account, write, dtype):
    with shapes_only():
        tensor = torch.zeros(2**14, 2**16 // dtype.itemsize, dtype=dtype)
        assert account.usage().allocated == GiB
        before = resident()
        result = WRITES[write](tensor)
        assert resident() - before < 256 * MiB
    assert result is None or result.numel() == tensor.numel()


@pytest.mark.usefixtures("any_grad_mode")
def test_large_host_tensors_cost_nothing_either(account):
    with shapes_only(), native.scope(on_host=True):
        tensor = torch.ones(2**36)
        assert account.usage().allocated == 0
        assert tensor[-1].item() == 0


@pytest.mark.usefixtures("any_grad_mode")
def test_small_tensors_and_indices_are_computed():
    with shapes_only():
        assert torch.ones(4).cumsum(0).tolist() == [1, 2, 3, 4]
        assert torch.arange(2**17).flip(0)[0] == 2**17 - 1
        assert torch.tensor([0, 3, 0, 3]).nonzero().tolist() == [[1], [3]]


def test_tensors_asked_for_on_meta_stay_there(account):
    with shapes_only(), torch.device("meta"):
        assert torch.nn.Linear(4096, 4096).weight.is_meta
    assert account.usage().allocated == 0


def block(x, weight, bias):
    hidden = functional.linear(functional.layer_norm(x, x.shape[-1:]), weight, bias)
    return functional.gelu(hidden).softmax(-1).transpose(0, 1).contiguous()


def test_autograd_keeps_what_it_keeps_when_computing(account):
    inputs = [torch.ones(s, requires_grad=True) for s in [(512, 256), (1024, 256), (1024,)]]

    def kept():
        before = account.usage().allocated
        result = block(*inputs)
        return account.usage().allocated - before, result.stride()

    computed = kept()
    with shapes_only():
        assert kept() == computed
    assert computed[0] > 3 * 512 * 1024 * 4


def test_wrong_shapes_are_still_an_error():
    with shapes_only(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.empty(512, 512) @ torch.empty(256, 512)


def test_the_device_still_runs_out():
    with shapes_only(), pytest.raises(torch.OutOfMemoryError):
        torch.zeros(81 * GiB, dtype=torch.int8)


def test_the_mode_nests_and_is_left_after_an_error():
    def fail():
        with shapes_only(), shapes_only():
            assert is_shapes_only()
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert not is_shapes_only()
    assert torch.ones(2**17).sum() == 2**17


def test_outside_a_dry_run_everything_is_computed(monkeypatch):
    monkeypatch.delenv("MEMPROFILE_DEVICE_SPEC")
    with shapes_only():
        assert torch.ones(2**17).sum() == 2**17


@pytest.mark.parametrize(
    ("operator", "run"),
    [
        ("aten.nonzero", torch.nonzero),
        ("aten._unique2", torch.unique),
        ("aten.fill_", lambda t: t[:, 0].fill_(1)),
    ],
)
def test_the_guard_names_the_operator_that_would_touch_too_much(monkeypatch, operator, run):
    monkeypatch.setenv(LIMIT_VARIABLE, "100 MiB")
    with shapes_only():
        run(torch.zeros(16, 16))
        with pytest.raises(MemprofileError, match=f"stopped at {operator}.*{LIMIT_VARIABLE}"):
            run(torch.zeros(2**15, 2**11))


def test_the_guard_counts_many_small_tensors(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "64 MiB")
    with shapes_only(), pytest.raises(MemprofileError, match=r"stopped at aten\.arange"):
        [torch.arange(2**20) for _ in range(64)]


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "lots")
    with pytest.raises(MemprofileError, match=LIMIT_VARIABLE), shapes_only():
        pass
