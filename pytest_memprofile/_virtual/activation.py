"""Decides which vLLM platform stands on the virtual device, and prepares the process for it."""

import os

from pytest_memprofile._devices.spec import DeviceSpec, spec_from_environment

_VLLM_DEFAULTS = {
    "VLLM_USE_V2_MODEL_RUNNER": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # OpenMP does not survive a fork
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}


def prepare() -> None:
    """The generic platform needs nothing before vLLM asks for it."""


def activate() -> str | None:
    spec = spec_from_environment()
    if spec is None or spec.kind != "virtual":
        return None
    for name, value in _VLLM_DEFAULTS.items():
        os.environ.setdefault(name, value)
    return "pytest_memprofile._virtual.generic.platform.VirtualPlatform"


def active_spec() -> DeviceSpec:
    spec = spec_from_environment()
    assert spec is not None, "the virtual platform was loaded without a virtual device"
    return spec
