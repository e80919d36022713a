"""Turns the value of --memprofile-device into a device that this machine has."""

import os
from dataclasses import replace
from importlib import metadata

from pytest_memprofile._backends import ACCELERATORS, backend_of, cards_of
from pytest_memprofile._devices.spec import DeviceSpec, parse_device
from pytest_memprofile._errors import MemprofileError


def resolve_device(text: str, *, dry_run: bool) -> DeviceSpec:
    if text.strip().lower() == "auto":
        kinds = (cards_of(DeviceSpec(name)) for name in ACCELERATORS)
        found = (kind.spec.backend for kind in kinds if kind.is_present() and not kind.is_hidden())
        text = "virtual" if dry_run else next(found, "virtual")
    spec = with_driver(parse_device(text, dry_run=dry_run))
    backend_of(spec).require_usable()
    return spec


def with_driver(spec: DeviceSpec) -> DeviceSpec:
    """An Ascend preset runs the real torch_npu if that is installed, and is generic otherwise."""
    if spec.preset is None or spec.preset.vendor != "ascend":
        return spec
    if "ascend" not in os.environ.get("VLLM_PLUGINS", "ascend").split(","):
        return spec  # the way to ask for vLLM's own worker
    if any(metadata.distributions(name="torch-npu")):
        return replace(spec, backend="npu")
    if metadata.entry_points(group="vllm.platform_plugins", name="ascend"):
        raise MemprofileError(
            "vllm-ascend is installed without torch-npu, which the virtual NPU runs; "
            "run the install command in docs/vllm-ascend.md again"
        )
    return spec
