"""What vLLM needs on each back end."""

import os
from importlib.metadata import entry_points

from pytest_memprofile._devices.spec import DeviceSpec, spec_from_environment
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._patching import before_import

_VLLM_DEFAULTS = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # OpenMP does not survive a fork
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # or importing vLLM starts CUDA builds in the background
}


def enter_process(spec: DeviceSpec) -> None:
    """Call as a process joins a run. vLLM's own hooks come too late for vllm-ascend."""
    if spec.is_virtual and spec.backend == "npu":
        from pytest_memprofile._engines.vllm import ascend

        ascend.install(spec)


def plugins_needed(spec: DeviceSpec) -> list[str]:
    """The names that VLLM_PLUGINS must have, if it is set."""
    vendors = ["ascend"] if spec.backend == "npu" else []
    return ["memprofile", *(["memprofile_virtual"] if spec.is_virtual else vendors)]


def runs_weight_loaders(spec: DeviceSpec) -> bool:
    """In a dry run."""
    return spec.backend == "npu"


def choose_platform() -> str | None:
    """The platform that this plugin offers vLLM. None leaves the choice to the other plugins."""
    spec = spec_from_environment()
    if spec is None or not spec.is_virtual:
        return None
    for name, value in _VLLM_DEFAULTS.items():
        os.environ.setdefault(name, value)
    if spec.backend != "generic":
        return None
    if _vllm_loads_ascend():
        # vLLM swallows what a platform plugin raises, so the error waits for this import.
        before_import("vllm_ascend.platform", _refuse_generic_device)
        return None
    os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")
    return "pytest_memprofile._engines.vllm.generic.platform.VirtualPlatform"


def _vllm_loads_ascend() -> bool:
    allowed = os.environ.get("VLLM_PLUGINS")
    installed = bool(entry_points(group="vllm.platform_plugins", name="ascend"))
    return installed and (allowed is None or "ascend" in allowed.split(","))


def _refuse_generic_device() -> None:
    raise MemprofileError(
        "vllm-ascend is installed, and it needs a virtual device that takes after an NPU; "
        "name an Ascend preset, as in --memprofile-device virtual:910b3:4GiB"
    )
