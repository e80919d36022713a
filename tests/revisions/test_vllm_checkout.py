"""A checkout of vLLM itself, with the real uv and a package index of empty stand-ins."""

from importlib import metadata

import pytest
from packaging.requirements import Requirement

from pytest_memprofile._revisions.pins import PinError
from pytest_memprofile._revisions.vllm_checkout import borrow_build
from pytest_memprofile._revisions.wheels import write_wheel
from tests.revisions.conftest import Clone

RELEASES = {"0.34.0": ("2.13", "0.6"), "0.35.0": ("2.13", "0.7"), "0.36.0": ("2.14", "0.7")}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")

    def add(name, version, *requires, files=None):
        write_wheel(folder, name, version, files or {}, requires=requires, entry_points={})

    plugins = (f"pytest-{name}" for name in ("asyncio", "forked", "mock", "timeout"))
    ours = (Requirement(each).name for each in metadata.requires("pytest-memprofile"))
    for name in {*ours, *plugins, "tblib"} - {"torch", "vllm"}:
        add(name, "8.99" if name == "pytest" else "99")
    for version in ("2.13", "2.14", "2.15"):
        add("torch", version)
    for version in ("0.6", "0.7", "0.8"):
        add("kernels", version)
    for release, (torch, kernels) in RELEASES.items():
        names = ("__init__.py", "deleted.py", "_C.so", "vendored/__init__.py")
        files = {f"vllm/{name}": release for name in names}
        add("vllm", release, f"torch=={torch}", f"kernels=={kernels}", files=files)
    return folder


@pytest.fixture
def pinning(tmp_path, offline_uv):
    def pinning(torch, kernels):
        clone = Clone(tmp_path)
        pins = {"requirements/cuda.txt": f"torch=={torch}\nkernels == {kernels}  # a comment"}
        ignored = {".gitignore": "*.so\nvllm/vendored/\n"}
        clone.commit("pins", {"vllm/__init__.py": "own", **pins, **ignored})
        return clone.path

    return pinning


@pytest.mark.parametrize(
    ("torch", "kernels", "nearest"),
    [("2.13", "0.6", "0.34.0"), ("2.13", "0.8", "0.35.0"), ("2.14", "0.7", "0.36.0")],
)
def test_only_what_a_build_makes_is_borrowed_from_the_nearest_wheel(
    pinning, torch, kernels, nearest
):
    copy = pinning(torch, kernels)
    python, release = borrow_build(copy, (), print)
    found = {f.relative_to(copy).as_posix(): f.read_text() for f in copy.glob("vllm/**/*.*")}
    assert release == nearest
    assert found == {
        "vllm/__init__.py": "own",
        "vllm/_C.so": nearest,
        "vllm/vendored/__init__.py": nearest,
    }
    assert any(python.parent.parent.glob(f"lib/*/site-packages/kernels-{kernels}.dist-info"))


def test_a_torch_that_no_wheel_is_built_for_is_named(pinning):
    with pytest.raises(PinError, match=r"pins torch==2\.15, and no wheel"):
        borrow_build(pinning("2.15", "0.7"), (), print)
