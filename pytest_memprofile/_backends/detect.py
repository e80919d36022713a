"""Turns the value of --memprofile-device into a device that this machine has."""

from pytest_memprofile._backends import ACCELERATORS, backend_of, cards_of
from pytest_memprofile._devices.spec import DeviceSpec, parse_device


def resolve_device(text: str, *, dry_run: bool) -> DeviceSpec:
    if text.strip().lower() == "auto":
        kinds = (cards_of(DeviceSpec(name)) for name in ACCELERATORS)
        found = (kind.spec.backend for kind in kinds if kind.is_present() and not kind.is_hidden())
        text = "virtual" if dry_run else next(found, "virtual")
    spec = parse_device(text, dry_run=dry_run)
    backend_of(spec).require_usable()
    return spec
