"""Arranges for this process and its children to find the virtual NPU. Does not import torch."""

import functools
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._virtual.activation import is_virtual_npu
from pytest_memprofile._virtual.ascend.imports import after_import, refuse_import

_IMPORTABLE = str(Path(__file__).with_name("importable"))
_prepared = False


def prepare_process() -> None:
    global _prepared
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # the real torch_npu may be installed
    inherited = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if _IMPORTABLE not in inherited:
        os.environ["PYTHONPATH"] = os.pathsep.join([_IMPORTABLE, *inherited])
    if _prepared:
        return
    _prepared = True
    sys.path.insert(0, _IMPORTABLE)
    after_import("vllm.v1.worker.worker_base", _require_stand_in)
    after_import("torch", _autoload)


def _autoload(torch: ModuleType) -> None:
    """As on hardware, importing torch is enough to get `torch.npu`."""
    import torch_npu  # noqa: F401


def _require_stand_in(worker_base: Any) -> None:
    """Tests that bring their own torch_npu are left alone, until one starts an engine on it."""
    start = worker_base.WorkerWrapperBase.init_worker

    @functools.wraps(start)
    def init_worker(*args: Any, **kwargs: Any) -> Any:
        if "virtual_process_bytes" not in vars(sys.modules["torch_npu"]):
            raise MemprofileError(
                "this process has another torch_npu in place of the virtual NPU's, such as a "
                "conftest's mock; move the test out from under that conftest"
            )
        return start(*args, **kwargs)

    worker_base.WorkerWrapperBase.init_worker = init_worker


def import_torch_npu() -> None:
    if not is_virtual_npu():
        raise ImportError(
            f"this process has no virtual NPU, but {_IMPORTABLE} is on its path; "
            "take it out of PYTHONPATH to import the real torch_npu"
        )
    prepare_process()
    from pytest_memprofile._virtual.ascend.package import install

    install()


def refuse_ascend_platform() -> None:
    """vLLM swallows what a platform plugin raises, so the error waits for the platform's import."""
    error = MemprofileError(
        "vllm-ascend is installed, and it needs a virtual device that takes after an NPU; "
        "name an Ascend preset, as in --memprofile-device virtual:910b3:4GiB"
    )
    refuse_import("vllm_ascend.platform", error)
