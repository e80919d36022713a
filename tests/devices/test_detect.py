import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest

from pytest_memprofile._backends import cards_of
from pytest_memprofile._backends.detect import resolve_device
from pytest_memprofile._data.sizes import GiB
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._errors import MemprofileError
from tests.devices.stand_in_drivers import NvmlError, install_npu_smi, install_nvml, install_program

pytestmark = pytest.mark.usefixtures("machine")


@pytest.fixture
def npus(machine, monkeypatch):
    (machine / "davinci0").touch()
    install_npu_smi(machine, 4)
    monkeypatch.setitem(sys.modules, "torch_npu", ModuleType("torch_npu"))


@pytest.fixture
def gpus(machine, monkeypatch):
    (machine / "nvidia0").touch()
    (machine / "lib").mkdir()
    for name in ("libc10.so", "libc10_cuda.so"):
        (machine / "lib" / name).touch()
    torch = ModuleType("torch")
    torch.__spec__ = ModuleSpec("torch", None, is_package=True)
    torch.__spec__.submodule_search_locations.append(str(machine))
    monkeypatch.setitem(sys.modules, "torch", torch)
    return install_nvml(monkeypatch, 3)


def auto():
    return resolve_device("auto", dry_run=False)


def test_auto_is_virtual_without_an_accelerator():
    assert auto() == DeviceSpec("generic", 4 * GiB)


def test_auto_prefers_the_npu_and_passes_over_what_is_hidden(npus, gpus, monkeypatch):
    assert auto() == DeviceSpec("npu")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "")
    assert auto() == DeviceSpec("cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert auto().is_virtual
    with pytest.raises(MemprofileError, match="CUDA_VISIBLE_DEVICES hides every"):
        resolve_device("cuda", dry_run=False)


def test_a_dry_run_is_virtual_even_beside_a_broken_device(machine):
    (machine / "davinci0").touch()
    assert resolve_device(" AUTO ", dry_run=True) == DeviceSpec("generic", 4 * GiB, dry_run=True)


@pytest.mark.parametrize("kind", ["npu", "cuda"])
def test_a_named_device_that_is_absent(kind):
    with pytest.raises(MemprofileError, match=r"this machine has no .*virtual:4GiB"):
        resolve_device(kind, dry_run=False)


def test_an_npu_without_its_tool(npus, machine):
    (machine / "npu-smi").unlink()
    with pytest.raises(MemprofileError, match="npu-smi was not found"):
        auto()


def test_an_npu_whose_driver_fails(machine):
    install_program(machine, "npu-smi", "echo dcmi module initialize failed; exit 187")
    with pytest.raises(MemprofileError, match=r"(?s)status 187.*dcmi module"):
        auto()


def test_an_npu_without_torch_npu(npus, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch_npu")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(MemprofileError, match="pip install torch-npu"):
        auto()


def test_a_gpu_whose_driver_fails(gpus):
    def fail():
        raise NvmlError("Driver Not Loaded")

    gpus.nvmlInit = fail
    with pytest.raises(MemprofileError, match="Driver Not Loaded"):
        auto()


def test_a_gpu_without_nvmls_bindings(gpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(MemprofileError, match="pip install nvidia-ml-py"):
        auto()


def test_a_gpu_with_a_cpu_build_of_torch(gpus, machine):
    (machine / "lib" / "libc10_cuda.so").unlink()
    with pytest.raises(MemprofileError, match="no CUDA build of torch"):
        auto()


@pytest.mark.parametrize(
    ("kind", "variable", "identities"),
    [
        ("npu", "1,3", ["npu 2 chip 0", "npu 6 chip 0"]),
        ("npu", "3,4", ["npu 6 chip 0"]),
        ("cuda", "2, 0", ["GPU-u2", "GPU-u0"]),
        ("cuda", "GPU-u1", ["GPU-u1"]),
        ("cuda", "1,7,0", ["GPU-u1"]),
        ("cuda", "MIG-abc", ["MIG-abc"]),
    ],
)
def test_visible_devices(npus, gpus, monkeypatch, kind, variable, identities):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", variable)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert [
        device.identity for device in cards_of(DeviceSpec(kind)).visible_devices()
    ] == identities


@pytest.mark.parametrize(
    ("kind", "variable"),
    [("npu", text) for text in ("1,0", "0,0", "4", "all")]
    + [("cuda", text) for text in ("0,0", "3", "GPU-", "all")],
)
def test_a_variable_that_selects_nothing(npus, gpus, monkeypatch, kind, variable):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", variable)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    with pytest.raises(MemprofileError, match="selects no"):
        resolve_device(kind, dry_run=False)


def test_detecting_and_leasing_import_no_torch(npus, machine):
    (machine / "torch_npu.py").write_text("raise SystemExit('imported')")
    script = (
        "import sys\n"
        "from pytest_memprofile._backends import detect, leases\n"
        "print(leases.DeviceLeases(detect.resolve_device('npu', dry_run=False)).acquire(2, 5))\n"
        "assert 'torch' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=machine, text=True)
    assert output == "{'ASCEND_RT_VISIBLE_DEVICES': '0,1'}\n"
