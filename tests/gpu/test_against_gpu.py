"""The same tests on a GPU and on the virtual CUDA device, figure by figure."""

import pytest

from pytest_memprofile._cli.against_virtual import virtual_device_like
from pytest_memprofile._data.profile import Device
from pytest_memprofile._data.sizes import MiB
from tests.gpu.engines import ENGINES

pytestmark = pytest.mark.gpu

# cuBLAS's workspace is larger from Hopper on, and a workload makes at most two of its own.
WORKSPACES = 2 * 32 * MiB


@pytest.fixture(scope="module")
def runs(module_project):
    module_project.write("test_models.py", "from tests.gpu.workloads import *")
    recorded = module_project.update(device="cuda")
    gated = module_project.gate(device="cuda")
    return recorded, gated, module_project.update(device="virtual:cuda:80GiB")


def figures(run, name):
    return {test["id"]: test["instances"][0][name] for test in run.report["tests"]}


def test_a_second_run_on_the_gpu_passes_with_equal_peaks(runs):
    recorded, gated, _ = runs
    assert (recorded.status, gated.status) == (0, 0)
    assert figures(gated, "peak_bytes") == figures(recorded, "peak_bytes")


def test_the_virtual_device_has_the_gpus_figures(runs):
    real, _, virtual = runs
    assert (real.status, virtual.status) == (0, 0)
    assert figures(virtual, "weights_bytes") == figures(real, "weights_bytes")
    peaks = figures(real, "peak_bytes")
    assert figures(virtual, "peak_bytes") == pytest.approx(peaks, abs=WORKSPACES)


@pytest.mark.parametrize("kind", ENGINES)
def test_a_dry_run_has_the_figures_of_vllm_on_the_gpu(project, kind):
    """To the targets of docs/accuracy.md."""
    project.write("test_engines.py", "from tests.gpu.engines import *")
    flags = f"test_engines.py::test_engine[{kind}]", "--memprofile-accept=vLLM has it"
    real = project.gate(*flags, device="cuda")
    assert real.status == 0
    (card,) = figures(real, "device_info").values()
    if (preset := virtual_device_like(Device(**card))) is None:
        pytest.skip(f"no preset takes after {card['model']}")
    virtual = project.gate(*flags, "--memprofile-dry-run", "--memprofile-no-limits", device=preset)
    for name, share in (
        ("weights_bytes", 0.01),
        ("kv_cache_bytes", 0.02),
        ("activation_bytes", 0.15),
    ):
        assert figures(virtual, name) == pytest.approx(figures(real, name), rel=share), name
