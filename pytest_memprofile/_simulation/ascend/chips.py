"""The chips that the Ascend presets name."""

from dataclasses import dataclass

from pytest_memprofile._devices.spec import DeviceSpec


@dataclass(frozen=True)
class Chip:
    family: str  # as vllm-ascend's builds name it
    cube_cores: int
    vector_cores: int


_CHIPS = {
    "Ascend910B1": Chip("A2", 24, 48),
    "Ascend910B2": Chip("A2", 24, 48),
    "Ascend910B3": Chip("A2", 20, 40),
    "Ascend910B4": Chip("A2", 20, 40),
    "Ascend910_9392": Chip("A3", 24, 48),
    "Ascend310P3": Chip("_310P", 8, 7),
}


def chip_of(spec: DeviceSpec) -> Chip:
    return _CHIPS[spec.virtual_device().model]
