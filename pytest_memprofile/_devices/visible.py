"""The real devices that this process may use, as its drivers and its environment list them."""

import os
import re
from dataclasses import dataclass

from pytest_memprofile._devices import npu_smi, nvml
from pytest_memprofile._errors import MemprofileError

VARIABLES = {"npu": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}


@dataclass(frozen=True)
class VisibleDevice:
    selector: str  # what names it in the visible-devices variable
    identity: str  # the same for every process of the host, whatever it can see


def all_hidden(kind: str) -> bool:
    """Whether the environment deliberately hides every device of this kind."""
    return os.environ.get(VARIABLES[kind], "unset").strip() in ("", "-1")


def visible_devices(kind: str) -> list[VisibleDevice]:
    if all_hidden(kind):
        return []
    if kind == "npu":
        chips = npu_smi.read_npu_smi().chips
        return [
            VisibleDevice(str(at), f"npu {chips[at].card} chip {chips[at].number}")
            for at in visible_npu_numbers(len(chips))
        ]
    return _visible_gpus(nvml.gpu_uuids())


def visible_npu_numbers(installed: int) -> list[int]:
    """The position in npu-smi's table of each device that torch_npu counts."""
    text = os.environ.get(VARIABLES["npu"])
    if text is None:
        return list(range(installed))
    well_formed = re.fullmatch(r"\d{1,9}(,\d{1,9})*,?", text, re.ASCII)
    numbers = [int(part) for part in text.split(",") if part] if well_formed else []
    if not numbers or numbers != sorted(set(numbers)) or numbers[0] >= installed:
        raise MemprofileError(
            f"{VARIABLES['npu']}={text!r} selects no NPU; list numbers from 0 to {installed - 1} "
            "in ascending order, with commas and no spaces"
        )
    return [number for number in numbers if number < installed]


def _visible_gpus(uuids: list[str]) -> list[VisibleDevice]:
    text = os.environ.get(VARIABLES["cuda"])
    if text is None:
        return [VisibleDevice(str(at), uuid) for at, uuid in enumerate(uuids)]
    devices = []
    for selector in map(str.strip, text.split(",")):
        identity = _gpu_identity(selector, uuids)
        if identity is None:
            break  # as CUDA does
        devices.append(VisibleDevice(selector, identity))
    if not devices or len({device.identity for device in devices}) < len(devices):
        raise MemprofileError(
            f"{VARIABLES['cuda']}={text!r} selects no GPU; name each once, "
            f"by number or UUID, from the {len(uuids)} that `nvidia-smi -L` lists"
        )
    return devices


def _gpu_identity(selector: str, uuids: list[str]) -> str | None:
    if selector.startswith("MIG-"):
        return selector
    if selector.startswith("GPU-"):
        matches = [uuid for uuid in uuids if uuid.startswith(selector)]
        return matches[0] if len(matches) == 1 else None
    return uuids[int(selector)] if selector.isdecimal() and int(selector) < len(uuids) else None
