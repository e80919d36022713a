"""Turns the value of --memprofile-device into a device that this machine has."""

import importlib.util
import os
import shutil
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from pytest_memprofile._devices.host import require_backing
from pytest_memprofile._devices.npu_smi import find_npu_smi
from pytest_memprofile._devices.spec import DeviceSpec, parse_device
from pytest_memprofile._devices.visible import VARIABLES, all_hidden, visible_devices
from pytest_memprofile._errors import MemprofileError

DEVICE_NODES = Path("/dev")

_NAMES = {"npu": "Ascend NPU", "cuda": "NVIDIA GPU"}
_WAY_OUT = "To run without one, use --memprofile-device virtual:4GiB."


def resolve_device(text: str, *, dry_run: bool) -> DeviceSpec:
    if text.strip().lower() == "auto":
        found = (kind for kind in _NAMES if _is_present(kind) and not all_hidden(kind))
        text = "virtual" if dry_run else next(found, "virtual")
    spec = parse_device(text, dry_run=dry_run)
    if spec.kind == "virtual":
        require_backing(spec)
        return with_driver(spec)
    _require_working(spec.kind)
    return spec


def with_driver(spec: DeviceSpec) -> DeviceSpec:
    """An Ascend preset runs the real torch_npu if that is installed, and is generic otherwise."""
    if spec.preset is None or spec.preset.vendor != "ascend":
        return spec
    if "ascend" not in os.environ.get("VLLM_PLUGINS", "ascend").split(","):
        return spec  # the way to ask for vLLM's own worker
    if any(metadata.distributions(name="torch-npu")):
        return replace(spec, driver="ascend")
    if metadata.entry_points(group="vllm.platform_plugins", name="ascend"):
        raise MemprofileError(
            "vllm-ascend is installed without torch-npu, which the virtual NPU runs; "
            "run the install command in docs/vllm-ascend.md again"
        )
    return spec


def _is_present(kind: str) -> bool:
    """Either sign will do: a device whose tool is missing, or the reverse, is a broken one."""
    if kind == "npu":
        return any(DEVICE_NODES.glob("davinci[0-9]*")) or find_npu_smi() is not None
    return any(DEVICE_NODES.glob("nvidia[0-9]*")) or shutil.which("nvidia-smi") is not None


def _require_working(kind: str) -> None:
    name = _NAMES[kind]
    if not _is_present(kind):
        raise MemprofileError(f"this machine has no {name}. {_WAY_OUT}")
    if all_hidden(kind):
        raise MemprofileError(f"{VARIABLES[kind]} hides every {name}; unset it. {_WAY_OUT}")
    try:
        if not visible_devices(kind):
            raise MemprofileError("its driver lists no device")
        _require_torch_for(kind)
    except MemprofileError as error:
        raise MemprofileError(f"cannot use this machine's {name}: {error}\n{_WAY_OUT}") from None


def _require_torch_for(kind: str) -> None:
    if kind == "npu":
        if "torch_npu" not in sys.modules and importlib.util.find_spec("torch_npu") is None:
            raise MemprofileError("torch_npu is not installed; run `pip install torch-npu`")
        return
    torch = importlib.util.find_spec("torch")
    folders = (torch and torch.submodule_search_locations) or ()
    # A CPU build ships libc10 without its CUDA half. Other layouts are left for the meter to try.
    libraries = {path.name for folder in folders for path in Path(folder).glob("lib/libc10*.so")}
    if torch is None or (libraries and "libc10_cuda.so" not in libraries):
        raise MemprofileError("no CUDA build of torch is installed; install one")
