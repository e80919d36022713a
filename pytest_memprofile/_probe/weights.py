"""Holds what loading took against the model's own parameters."""

from typing import Any

from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._errors import MemprofileError


def require_weights(model: Any, device_type: str, held_bytes: int) -> None:
    """A virtual device that sized a weight wrongly would make every other figure wrong too."""
    storages: dict[int, int] = {}
    for name, parameter in model.named_parameters():
        storage = parameter.untyped_storage()
        if parameter.device.type != device_type or not parameter.numel():
            continue  # offloaded, or dropped
        needed = parameter.numel() * parameter.element_size() if parameter.is_contiguous() else 0
        if storage.nbytes() < needed:
            raise MemprofileError(
                f"the weight {name} has {format_size(storage.nbytes())} of storage for "
                f"{format_size(needed)} of elements; please report it with the model's config"
            )
        storages[storage.data_ptr()] = storage.nbytes()
    if held_bytes < (weights := sum(storages.values())):
        raise MemprofileError(
            f"the model has {format_size(weights)} of parameters, and the meter saw "
            f"{format_size(held_bytes)}; docs/support.md lists the releases that work"
        )
