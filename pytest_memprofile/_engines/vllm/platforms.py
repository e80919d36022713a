"""The `Platform` of each back end."""

import os
from functools import partial

from pytest_memprofile._devices.spec import BackendName, DeviceSpec, spec_from_environment
from pytest_memprofile._engines.vllm.ascend import OnAscend
from pytest_memprofile._engines.vllm.cuda import OnCuda
from pytest_memprofile._engines.vllm.generic import OnGeneric
from pytest_memprofile._engines.vllm.platform import Platform
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._patching import before_import

_PLATFORMS: dict[BackendName, type[Platform]] = {
    "npu": OnAscend,
    "cuda": OnCuda,
    "generic": OnGeneric,
}
_VLLM_DEFAULTS = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # OpenMP does not survive a fork
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # or importing vLLM starts CUDA builds in the background
}
# vLLM swallows what a platform plugin raises, so an error waits for the first of these.
_FIRST_USES = ("vllm_ascend.platform", "vllm.engine.arg_utils")


def platform_of(spec: DeviceSpec) -> Platform:
    return _PLATFORMS[spec.backend](spec)


def enter_process(spec: DeviceSpec) -> None:
    if spec.is_virtual:
        platform_of(spec).enter_process()
        for module in _FIRST_USES:
            before_import(module, partial(_require_fit, spec))


def choose_platform() -> str | None:
    spec = spec_from_environment()
    if spec is None or not spec.is_virtual:
        return None
    for name, value in _VLLM_DEFAULTS.items():
        os.environ.setdefault(name, value)
    platform = platform_of(spec)
    return None if platform.misfit() else platform.own_platform()


def _require_fit(spec: DeviceSpec) -> None:
    if spec_from_environment() == spec and (misfit := platform_of(spec).misfit()):
        raise MemprofileError(misfit)
