import sys
from types import ModuleType

import pytest

from pytest_memprofile import MemprofileError, _patch_inventory, _patching
from pytest_memprofile._engines.vllm.supported import newer_than_tested
from pytest_memprofile._patch_inventory import applied_that_can_change_allocation, inventory
from pytest_memprofile._patching import EVER_APPLIED, replacing
from pytest_memprofile._probe.weights import require_weights


@pytest.fixture
def library(monkeypatch):
    module = ModuleType("library")
    exec("class Thing:\n @classmethod\n def make(cls, n): return cls, n", vars(module))
    monkeypatch.setitem(sys.modules, "library", module)
    monkeypatch.setattr(_patching, "DECLARED", [])
    return module


def doubling(name):
    return _patching.wrapping("library", name)(lambda make, cls, n: make(cls, 2 * n))


def test_a_patch_is_applied_once_and_keeps_its_kind(library):
    patch = doubling("Thing.make")
    patch.apply()
    patch.apply()
    assert library.Thing.make(1) == (library.Thing, 2)


def test_a_temporary_patch_is_undone(library):
    with doubling("Thing.make").applied():
        assert library.Thing.make(1)[1] == 2
    assert library.Thing.make(1)[1] == 1


@pytest.mark.parametrize("name", ["Thing.build", "Other.make"])
def test_a_target_that_has_moved_is_an_error(library, name):
    with pytest.raises(MemprofileError, match=f"has no library.{name}"):
        doubling(name).apply()


def test_a_release_newer_than_any_tested_is_named():
    assert list(newer_than_tested({"vllm": "0.35.0", "vllm-ascend": "0.23.0.post1"})) == []
    (warning,) = newer_than_tested({"vllm-ascend": "0.99.0rc1"})
    assert "vllm-ascend 0.99.0rc1 is newer than any tested" in warning


def test_weights_that_disagree_with_the_parameters_are_an_error():
    import torch

    model = torch.nn.Linear(64, 64, bias=False)
    require_weights(model, "cpu", model.weight.nbytes)
    with pytest.raises(MemprofileError, match="16 KiB of parameters, and the meter saw 8 KiB"):
        require_weights(model, "cpu", model.weight.nbytes // 2)
    model.weight.untyped_storage().resize_(1)
    with pytest.raises(MemprofileError, match="weight has 1 B of storage"):
        require_weights(model, "cpu", 2**20)


def test_only_an_applied_patch_that_can_change_allocation_is_reported(monkeypatch):
    [batches] = (group for group in inventory() if group.name == "whole batches")
    monkeypatch.setattr(_patch_inventory, "EVER_APPLIED", {("_probe.children", "os:_exit")})
    assert applied_that_can_change_allocation() == ()
    _patch_inventory.EVER_APPLIED.add((batches.module, batches.targets[0]))
    assert applied_that_can_change_allocation() == ("whole batches",)
    with replacing("json", "dumps", repr).applied():
        assert (__name__, "json:dumps") in EVER_APPLIED
