"""The value of --memprofile-device, and how it reaches every process of a run."""

import os
import re
from dataclasses import dataclass
from typing import Literal

import msgspec

from pytest_memprofile._data.profile import Device
from pytest_memprofile._data.sizes import GiB, MiB, format_size, parse_size
from pytest_memprofile._devices.presets import GENERIC_CUDA, PRESETS, Preset, presets_named
from pytest_memprofile._errors import MemprofileError

BackendName = Literal["npu", "cuda", "generic"]

DEVICE_VARIABLE = "MEMPROFILE_DEVICE_SPEC"
DEFAULT_VIRTUAL_BYTES = 4 * GiB
MAX_VIRTUAL_DEVICES = 16  # kDevices in native/ledger.h

_BACKEND_OF_VENDOR: dict[str, BackendName] = {"ascend": "npu", "nvidia": "cuda"}
_FORMS = (
    "auto, npu, cuda, virtual:4GiB, virtual:4GiBx2, virtual:cuda, virtual:PRESET "
    "or virtual:PRESET:8GiB"
)


@dataclass(frozen=True)
class DeviceSpec:
    backend: BackendName
    # The rest describes a virtual device.
    total_bytes: int = 0
    count: int = 1
    preset_name: str | None = None
    dry_run: bool = False
    ledger: str | None = None  # the file through which processes share its free memory
    one_rank: bool = False  # whether rank 0 stands for the ranks that are like it

    @property
    def is_virtual(self) -> bool:
        return self.total_bytes > 0

    @property
    def preset(self) -> Preset | None:
        return PRESETS[self.preset_name] if self.preset_name else None

    def virtual_device(self, index: int = 0) -> Device:
        generic = GENERIC_CUDA.model if self.backend == "cuda" else "generic"
        model = self.preset.model if self.preset else generic
        return Device(model, self.total_bytes, "dry_run" if self.dry_run else "virtual", index)

    def environment(self) -> dict[str, str]:
        return {DEVICE_VARIABLE: msgspec.json.encode(self).decode()}


def spec_from_environment() -> DeviceSpec | None:
    """The device that the gate turned on for this process, if any."""
    text = os.environ.get(DEVICE_VARIABLE)
    return msgspec.json.decode(text, type=DeviceSpec) if text else None


def active_spec() -> DeviceSpec:
    """For what vLLM makes by name, and so cannot be handed the device."""
    spec = spec_from_environment()
    assert spec is not None, "the gate has turned no device on"
    return spec


def is_dry_run() -> bool:
    """For patches, which stay in a process after its run has ended."""
    spec = spec_from_environment()
    return spec is not None and spec.dry_run


def parse_device(text: str, *, dry_run: bool = False) -> DeviceSpec:
    """Read any form but `auto`, which detection turns into one of these."""
    kind, _, details = text.strip().lower().partition(":")
    if kind == "virtual":
        return _parse_virtual(details.strip(), dry_run)
    if kind not in ("npu", "cuda") or details:
        meant = " or ".join(f"virtual:{name}" for name in presets_named(kind))
        raise MemprofileError(f"{text!r} is not a device; use {meant or _FORMS}")
    if dry_run:
        raise MemprofileError(f"a dry run needs a virtual device, not {kind}; use virtual:PRESET")
    return DeviceSpec("npu" if kind == "npu" else "cuda")


def _parse_virtual(details: str, dry_run: bool) -> DeviceSpec:
    count = 1
    if several := re.fullmatch(r"(.+?)\s*(?<!t)x\s*(\d{1,9})", details):  # but not RTX's x
        details, count = several[1], int(several[2])
    if not 1 <= count <= MAX_VIRTUAL_DEVICES:
        raise MemprofileError(f"ask for 1 to {MAX_VIRTUAL_DEVICES} virtual devices, not {count}")
    name, _, size = details.partition(":")
    preset_name = _preset_name(name)
    preset = PRESETS[preset_name] if preset_name else GENERIC_CUDA if name == "cuda" else None
    try:
        if preset:
            total = _device_size(size) if size else preset.total_bytes
        else:
            total = _device_size(details) if details else DEFAULT_VIRTUAL_BYTES
    except MemprofileError as error:
        raise MemprofileError(f"{error}; or name a preset: {', '.join(PRESETS)}") from None
    if preset is None:
        return DeviceSpec("generic", total, count, dry_run=dry_run)
    backend = _BACKEND_OF_VENDOR[preset.vendor]
    if backend == "cuda" and total <= (context := preset.context_bytes or 0):
        raise MemprofileError(
            f"each process's context takes {format_size(context)} of a virtual CUDA device; "
            f"ask for more, as in virtual:{preset_name or name}:4GiB"
        )
    return DeviceSpec(backend, total, count, preset_name, dry_run)


def _preset_name(name: str) -> str | None:
    names = presets_named(name)
    if len(names) > 1:
        cards = ", ".join(f"{it} ({format_size(PRESETS[it].total_bytes)})" for it in names)
        raise MemprofileError(f"{name!r} is a family of cards; name one of {cards}")
    return names[0] if names else None


def _device_size(text: str) -> int:
    """A card's name, such as 3090 or 310B, would pass for a few bytes."""
    if not MiB <= (total := parse_size(text)) < 2**50:
        raise MemprofileError(
            f"a virtual device cannot hold {total} bytes; give a size with its unit, like 4GiB"
        )
    return total
