"""Decides which vLLM platform stands on the virtual device, and prepares the process for it."""

import functools
import os
from importlib.metadata import entry_points

from pytest_memprofile._devices.spec import DeviceSpec, spec_from_environment

_VLLM_DEFAULTS = {
    "VLLM_USE_V2_MODEL_RUNNER": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # OpenMP does not survive a fork
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # or importing vLLM starts CUDA builds in the background
}


def prepare() -> None:
    if is_virtual_npu():
        from pytest_memprofile._virtual.ascend.preparation import prepare_process

        prepare_process()


def activate() -> str | None:
    """The platform that this plugin offers vLLM. None leaves the choice to the other plugins."""
    spec = spec_from_environment()
    if spec is None or spec.kind != "virtual":
        return None
    for name, value in _VLLM_DEFAULTS.items():
        os.environ.setdefault(name, value)
    if not _vllm_loads_ascend():
        return "pytest_memprofile._virtual.generic.platform.VirtualPlatform"

    from pytest_memprofile._virtual.ascend import preparation

    if is_virtual_npu():
        preparation.prepare_process()
    else:
        preparation.refuse_ascend_platform()
    return None


def is_virtual_npu() -> bool:
    spec = spec_from_environment()
    return bool(spec and spec.preset and spec.preset.vendor == "ascend" and _vllm_loads_ascend())


def active_spec() -> DeviceSpec:
    spec = spec_from_environment()
    assert spec is not None, "the virtual platform was loaded without a virtual device"
    return spec


def _vllm_loads_ascend() -> bool:
    allowed = os.environ.get("VLLM_PLUGINS")
    return _ascend_is_installed() and (allowed is None or "ascend" in allowed.split(","))


@functools.cache
def _ascend_is_installed() -> bool:
    return bool(entry_points(group="vllm.platform_plugins", name="ascend"))
