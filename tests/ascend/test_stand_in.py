"""torch with the stand-in installed, as a user's test sees it."""

import pytest

pytestmark = pytest.mark.ascend

PRELUDE = """
        import pytest
        from pytest_memprofile import MemprofileError, _virtual
        _virtual.prepare()
        import torch
"""


@pytest.fixture
def run(run_python):
    return lambda source, *device: run_python(PRELUDE + source, *device)


@pytest.mark.parametrize(
    "first", ["torch_npu", "pytest_memprofile._meters.cpu", "pytest_memprofile._virtual.memory"]
)
def test_any_order_of_imports_works(run_python, first):
    source = f"""
        from pytest_memprofile import _virtual
        _virtual.prepare()
        import {first}, torch
        print(torch.npu.get_device_name())
    """
    assert run_python(source).strip() == "Ascend910B3"


def test_a_child_finds_it_whatever_it_imports_first(run):
    run("""
        import subprocess, sys
        for first in ("vllm_ascend.platform", "vllm_ascend.worker.worker"):
            subprocess.run([sys.executable, "-c", f'''if True:
                import {first}
                from vllm.platforms import current_platform
                assert type(current_platform).__name__ == "NPUPlatform"
                assert current_platform.check_and_update_config.__wrapped__
            '''], check=True)
        unswitched = subprocess.run([sys.executable, "-c", "import torch_npu"], capture_output=True,
                                    env={"PYTHONPATH": sys.path[0]})
        assert b"take it out of PYTHONPATH" in unswitched.stderr
    """)


def test_only_the_npus_tensors_are_counted(run):
    run("""
        torch.npu.set_device("npu:0")
        held = torch.npu.memory_allocated
        host = [torch.ones(256, device="cpu"), torch.ones(256, pin_memory=True)]
        assert held() == 0
        moved = host[0].to("npu", non_blocking=True)
        host[0].zero_()
        assert held() == 1024 and moved.sum() == 256
        assert moved.npu() is moved and moved.to(device=0) is moved
        moved = moved.cpu()
        assert held() == 0
        with torch.device("npu"):
            layer = torch.nn.Linear(16, 16, bias=False)
        made = [torch.zeros_like(host[0], device="npu"), host[0].new_ones(256, device="npu:0")]
        assert held() == 3 * 1024
        free, total = torch.npu.mem_get_info()
        assert total == 2**30 and free <= total - held()
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**30, device="npu")
    """)


def test_each_device_has_its_own_count(run):
    source = """
        x = torch.ones(256, device="npu:1")
        assert [torch.npu.memory_allocated(index) for index in (0, 1)] == [0, 1024]
        y = x.to("npu:0")
        assert [torch.npu.memory_allocated(index) for index in (0, 1)] == [1024, 1024]
        with pytest.raises(RuntimeError, match="no virtual device 2"):
            torch.npu.set_device(2)
    """
    run(source, "virtual:910b3:1GiBx2")


def test_the_rest_of_torch_still_works(run, tmp_path):
    (tmp_path / "scripted.py").write_text("import torch\ndef ones(n: int): return torch.ones(n)")
    run("""
        import scripted
        assert torch.jit.script(scripted.ones)(3).sum() == 3
        assert torch.compile(scripted.ones, backend="eager")(3).sum() == 3
        generator = torch.Generator(device="npu").manual_seed(1)
        assert isinstance(generator, torch.Generator)
        x = torch.rand(3, device="npu", generator=generator, requires_grad=True)
        (2 * x).sum().backward()
        assert x.grad.tolist() == [2, 2, 2]
        with torch.device("meta"):
            assert torch.empty(3).is_meta
    """)


def test_an_operator_with_no_stand_in_is_named(run):
    run("""
        from torch_npu import npu_grouped_matmul
        with pytest.raises(MemprofileError, match="no stand-in for torch_npu.npu_grouped_matmul"):
            npu_grouped_matmul()
    """)


def test_the_npu_meter_reads_it(run):
    run("""
        from pytest_memprofile._devices.spec import spec_from_environment
        from pytest_memprofile._meters import open_meter
        from pytest_memprofile._meters.accelerator.meter import AcceleratorMeter
        meter = open_meter(spec_from_environment())
        assert isinstance(meter, AcceleratorMeter)
        account = meter.open_account()
        account.bind()
        account.enter()
        kept = torch.empty(1000, dtype=torch.int8, device="npu")
        torch.empty(5000, dtype=torch.int8, device="npu")
        assert account.usage().requested == 1000 and account.take_peak() == 6000
        assert torch.npu.max_memory_allocated() == 6000  # taking our peak left the engine's
    """)
