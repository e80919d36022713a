"""How torch_npu and vllm-ascend identify the chip that the preset names."""

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._virtual.activation import active_spec

# vllm-ascend's name for each family, and torch_npu's SocVersion enumeration within it.
_FAMILIES = {
    "_310P": (200, ("310P1", "310P2", "310P3", "310P4", "310P5", "310P7")),
    "A2": (220, ("910B1", "910B2", "910B2C", "910B3", "910B4", "910B4-1")),
    "A3": (250, ("910_9391", "910_9392", "910_9381", "910_9382", "910_9372", "910_9362")),
}


def family() -> str:
    return _identify()[0]


def soc_version() -> int:
    return _identify()[1]


def _identify() -> tuple[str, int]:
    model = active_spec().virtual_device().model
    chip = model.removeprefix("Ascend")
    for name, (first_version, chips) in _FAMILIES.items():
        if chip in chips:
            return name, first_version + chips.index(chip)
    raise MemprofileError(f"the virtual NPU cannot stand in for {model}; use virtual:910b3")
