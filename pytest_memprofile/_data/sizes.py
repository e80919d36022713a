"""Byte counts as people type and read them."""

import re
from fractions import Fraction

from pytest_memprofile._errors import MemprofileError

KiB, MiB, GiB, TiB = 2**10, 2**20, 2**30, 2**40

_UNITS = {
    "": 1,
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
    **dict.fromkeys(("kib", "ki"), KiB),
    **dict.fromkeys(("mib", "mi"), MiB),
    **dict.fromkeys(("gib", "gi"), GiB),
    **dict.fromkeys(("tib", "ti"), TiB),
}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*([a-z]*)", re.ASCII)


def parse_size(value: object) -> int:
    """Read 1048576, "1.5 GiB", "2Gi" or "512MB". Units are read in any letter case."""
    text = " ".join(str(value).lower().split())
    match = _SIZE.fullmatch(text)
    if match is None:
        raise MemprofileError(f'{value!r} is not a size; write one like "1.5 GiB" or 1048576')
    number, unit = match.groups()
    if unit in ("k", "m", "g", "t"):
        prefix = f"{number} {unit.upper()}"
        raise MemprofileError(f'{value!r} is ambiguous; write "{prefix}iB" or "{prefix}B"')
    if unit not in _UNITS:
        raise MemprofileError(f"{value!r} has an unknown unit; use B, KiB, MiB, GiB, KB, MB or GB")
    size = Fraction(number) * _UNITS[unit]
    if _UNITS[unit] == 1 and size.denominator != 1:
        raise MemprofileError(f'{value!r} is not a whole number of bytes; add a unit, or "%"')
    return round(size)


def format_size(size: float) -> str:
    """Three significant digits in binary units: "1.88 GiB", "16 KiB", "0 B"."""
    for unit, name in ((TiB, "TiB"), (GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if abs(size) >= unit:
            scaled = size / unit
            return f"{scaled:.0f} {name}" if abs(scaled) >= 99.95 else f"{scaled:.3g} {name}"
    return f"{size:.0f} B"


def format_change(size: float) -> str:
    return f"{'+' if size >= 0 else ''}{format_size(size)}"
