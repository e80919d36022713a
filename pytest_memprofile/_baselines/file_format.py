"""One module's baselines as JSON."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.figures import COUNTS, SIZES, TABLES, Figures
from pytest_memprofile._data.places import OTHER, Sizes
from pytest_memprofile._data.sizes import KiB, MiB, format_size, parse_size
from pytest_memprofile._data.upgrade import device_of, without_retired_keys
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._stored_files import encode, read_document

BASELINE_FORMAT = 3
MAX_BYTES = 128 * MiB

_GROWTH, _CONTEXT = "growth_bytes_per_layer", "context"
_PLACES, _KNOWN = "places", "known_faults"
_SECTIONS = (_PLACES, "calls", "limits")


class Key(NamedTuple):
    test: str  # the id without its module, so that the file can move with the module
    device: str
    instance: str


Entries = dict[Key, Figures]


def read_entries(path: Path) -> Entries:
    document = read_document(
        path, kind="baseline file", newest_format=BASELINE_FORMAT, max_bytes=MAX_BYTES
    )
    try:
        if unknown := document.keys() - {"format", "tests"}:
            raise _invalid((min(unknown),), 'unknown key; only "format" and "tests" go here')
        return {
            Key(test, device_of(device, entry), instance): entry
            for test, devices in _members(document.get("tests"), ("tests",))
            for device, instances in _members(devices, ("tests", test))
            for instance, figures in _members(instances, ("tests", test, device))
            for entry in [_figures(figures, ("tests", test, device, instance))]
        }
    except MemprofileError as error:
        raise MemprofileError(f"{path}, {error}") from None


def _figures(stored: object, where: tuple[str, ...]) -> Figures:
    fields: dict[str, Any] = {}
    for name, value in _members(stored, where):
        here = (*where, name)
        if name in SIZES:
            if value is not None:
                fields[name] = _size(value, here)
        elif name == _GROWTH:
            fields[name] = {
                phase: {
                    stack: _size(size, (*here, phase, stack))
                    for stack, size in _members(stacks, (*here, phase))
                }
                for phase, stacks in _members(value, here)
            }
        elif name in COUNTS:
            if value is not None:
                fields[name] = _count(value, here)
        elif name in TABLES:
            fields[name] = _places(value, here)
        elif name in _SECTIONS:
            fields[name] = {
                section: _places(places, (*here, section))
                for section, places in _members(value, here)
            }
        elif name == _KNOWN:
            faults = (_fault(key, fault, (*here, key)) for key, fault in _members(value, here))
            fields[name] = tuple(sorted(faults, key=lambda fault: fault.identity))
        elif name == _CONTEXT:
            context = {key: _text(text, (*here, key)) for key, text in _members(value, here)}
            fields[name] = without_retired_keys(context)
        else:
            known = ", ".join((*SIZES, *COUNTS, _GROWTH, *TABLES, *_SECTIONS, _KNOWN, _CONTEXT))
            raise _invalid(here, f"unknown figure; use {known}")
    if "weights_bytes" not in fields:
        raise _invalid(where, "weights_bytes is missing; restore it, or delete the whole entry")
    return Figures(**fields)


def _fault(key: str, stored: object, where: tuple[str, ...]) -> Fault:
    members = dict(_members(stored, where))
    if not {"size", "reason"} <= members.keys() <= {"size", "reason", _PLACES}:
        raise _invalid(where, 'a known fault has "size" and "reason", and may have "places"')
    check, _, subject = key.partition(": ")
    places = _members(members.get(_PLACES, {}), (*where, _PLACES))
    return Fault(
        check=check,
        subject=subject,
        size_bytes=_size(members["size"], (*where, "size")),
        places={name: _size(size, (*where, _PLACES, name)) for name, size in places},
        reason=_text(members["reason"], (*where, "reason")),
    )


def _places(stored: object, where: tuple[str, ...]) -> Sizes:
    if not isinstance(stored, dict):  # a section that names no place is only its size
        return {OTHER: _size(stored, where)}
    return {name: _size(size, (*where, name)) for name, size in stored.items()}


def _count(value: object, where: tuple[str, ...]) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not re.fullmatch(r"[0-9]{1,20}", text := str(value).strip()):
        raise _invalid(where, f"{value!r} is not a whole number; write one like 131072")
    return int(text)


def _members(value: object, where: tuple[str, ...]) -> Iterator[tuple[str, object]]:
    if not isinstance(value, dict):
        raise _invalid(where, "expected a JSON object")
    return iter(value.items())


def _text(value: object, where: tuple[str, ...]) -> str:
    if not isinstance(value, str):
        raise _invalid(where, "expected text; put it in quotes")
    return value


def _size(value: object, where: tuple[str, ...]) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).strip()
    try:
        return -parse_size(text[1:]) if text.startswith("-") else parse_size(value)
    except MemprofileError as error:
        raise _invalid(where, str(error)) from None


def _invalid(where: tuple[str, ...], problem: str) -> MemprofileError:
    return MemprofileError(f"at {' > '.join(map(repr, where))}: {problem}")


def render_entries(entries: Entries, path: Path) -> bytes:
    tests: dict[str, dict[str, dict[str, object]]] = {}
    for key in sorted(entries):
        instances = tests.setdefault(key.test, {}).setdefault(key.device, {})
        instances[key.instance] = _stored(entries[key])
    document = {"format": BASELINE_FORMAT, "tests": tests}
    data = encode(json.dumps(document, indent=2, ensure_ascii=False) + "\n")
    if len(data) > MAX_BYTES:
        raise MemprofileError(f"{path} would pass {format_size(MAX_BYTES)}; split its module up")
    return data


def _stored(figures: Figures) -> dict[str, object]:
    stored: dict[str, object] = {
        name: exact_size(size) for name in SIZES if (size := getattr(figures, name)) is not None
    }
    stored |= {name: count for name in COUNTS if (count := getattr(figures, name)) is not None}
    if figures.growth_bytes_per_layer:
        stored[_GROWTH] = {
            phase: {stack: exact_size(size) for stack, size in sorted(stacks.items())}
            for phase, stacks in sorted(figures.growth_bytes_per_layer.items())
        }
    for name in TABLES:
        if (table := getattr(figures, name)) is not None:
            stored[name] = _stored_places(table)
    for name in _SECTIONS:
        if (sections := getattr(figures, name)) != getattr(Figures(), name):
            stored[name] = {key: _stored_places(sizes) for key, sizes in sorted(sections.items())}
    if figures.known_faults:
        stored[_KNOWN] = {
            fault.name: {
                "size": exact_size(fault.size_bytes),
                "reason": fault.reason,
                _PLACES: {name: exact_size(size) for name, size in sorted(fault.places.items())},
            }
            for fault in figures.known_faults
        }
    if figures.context:
        stored[_CONTEXT] = dict(sorted(figures.context.items()))
    return stored


def _stored_places(sizes: Sizes) -> object:
    if sizes.keys() == {OTHER}:
        return exact_size(sizes[OTHER])
    return {name: exact_size(size) for name, size in sorted(sizes.items())}


def exact_size(size: int) -> str:
    """The shortest decimal that reads back as this very byte count: "256.567017 MiB".

    Never in GiB, so that a figure's old and new values can be subtracted by eye.
    """
    if size < 0:
        return f"-{exact_size(-size)}"
    for unit, name in ((MiB, "MiB"), (KiB, "KiB")):
        if size >= unit:
            return f"{_shortest_decimal(size, unit)} {name}"
    return f"{size} B"


def _shortest_decimal(size: int, unit: int) -> str:
    places, scale = 0, 1
    while True:
        digits = (size * scale + unit // 2) // unit
        if 2 * abs(digits * unit - size * scale) < scale:  # within half a byte
            whole, part = divmod(digits, scale)
            return f"{whole}.{part:0{places}}" if places else str(whole)
        places, scale = places + 1, scale * 10
