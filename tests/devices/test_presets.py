"""A preset means one thing, or is an error that says what to install."""

import sys

import pytest

from pytest_memprofile._backends.detect import resolve_device
from pytest_memprofile._data.figures import Figures
from pytest_memprofile._data.profile import Device
from pytest_memprofile._data.upgrade import device_of
from pytest_memprofile._engines.vllm.platforms import platform_of
from pytest_memprofile._errors import MemprofileError

FILES = {
    "torch": ("torch/__init__.py", "torch/lib/libc10.so", "torch/lib/libc10_cuda.so"),
    "torch+cpu": ("torch/__init__.py", "torch/lib/libc10.so"),
    "torch_npu": ("torch_npu/__init__.py",),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes these the only installed distributions."""

    def install(*builds):
        for build in builds:
            name, plus, variant = build.partition("+")
            (folder := tmp_path / f"{name}-1.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1{plus}{variant}\n")
            if name == "vllm_ascend":
                (folder / "entry_points.txt").write_text("[vllm.platform_plugins]\nascend = a:b\n")
            for file in FILES.get(build, ()):
                (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / file).touch()
        monkeypatch.setattr(sys, "path", [str(tmp_path)])
        for name in ("torch", "torch_npu"):
            monkeypatch.delitem(sys.modules, name, raising=False)

    return install


def complaint(name):
    try:
        return platform_of(resolve_device(f"virtual:{name}", dry_run=True)).misfit()
    except MemprofileError as error:
        return str(error)


@pytest.mark.parametrize(
    ("name", "installed"),
    [
        ("910b3", "torch+cpu torch_npu vllm vllm_ascend"),
        ("h100", "torch torch_npu vllm"),
        ("4GiB", "torch+cpu vllm+cpu"),
    ],
)
def test_a_device_with_what_it_needs_is_accepted(install, name, installed):
    install(*installed.split())
    assert complaint(name) is None


@pytest.mark.parametrize(
    ("name", "installed", "remedy"),
    [
        ("910b3", "torch vllm", "pip install torch-npu"),
        ("910b3", "torch torch_npu vllm", "memprofile setup"),
        ("h100", "torch+cpu vllm", "no CUDA build of torch is installed"),
        ("h100", "torch vllm+cpu", "this vLLM is built for the CPU"),
        ("h100", "torch torch_npu vllm vllm_ascend", "name an Ascend preset"),
        ("4GiB", "torch torch_npu vllm vllm_ascend", "name an Ascend preset"),
    ],
)
def test_a_device_without_what_it_needs_says_what_to_do(install, name, installed, remedy):
    install(*installed.split())
    assert remedy in complaint(name)


def test_a_card_keeps_its_key_whatever_its_driver_reserves():
    labels = {Device("910B4", round(size * 2**30), "hardware").label for size in (29.49, 29.51)}
    stored = {device_of(f"910B4 {size} GiB (real device)", Figures()) for size in (29, 30, 32)}
    assert labels == stored == {"910B4 32 GiB (real device)"}
    assert Device("910B4", 61 * 2**30, "hardware").label not in labels
