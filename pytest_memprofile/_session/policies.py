"""Reads what the config file and the marker say about how to judge a test."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, cast, get_args

import pytest

from pytest_memprofile._checks import CHECKS
from pytest_memprofile._data.policy import Missing, Policy, Tolerance
from pytest_memprofile._data.sizes import KiB, parse_size
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._session.config_file import unquoted


@dataclass(frozen=True)
class MarkerOptions:
    """All that one test asks of the gate."""

    policy: Policy
    enabled: bool = True
    devices: int | None = None
    limits: bool | None = None  # None leaves it to the run
    limit_stated_on: Literal["test", "parent"] | None = None  # where a marker has max_layer_growth


def parse_tolerance(value: object) -> Tolerance:
    """Read "5%", "16 MiB", 1048576, or one of each kind: "5%, 16 MiB"."""
    parts = value if isinstance(value, (tuple, list)) else re.split(r",\s+|(?<=\D),", str(value))
    shares, sizes = [], []
    for part in parts:
        if percent := re.fullmatch(r"\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*%\s*", str(part)):
            shares.append(float(percent[1]) / 100)
        else:
            sizes.append(parse_size(part))
    if len(shares) > 1 or len(sizes) > 1:
        raise MemprofileError(f"{value!r} is ambiguous; give one percentage and one size at most")
    return Tolerance(sum(sizes), sum(shares))


def tolerance_table(value: dict[str, Any] | list[str] | str) -> dict[str, Any]:
    """From a config file: a TOML table, or lines such as "peak = 5%, 16 MiB"."""
    lines = value.splitlines() if isinstance(value, str) else value
    pairs = lines.items() if isinstance(lines, dict) else map(_pair, filter(unquoted, lines))
    table: dict[str, Any] = {}
    for name, tolerance in pairs:
        if (check := _check_name(name)) in table:
            raise MemprofileError(f"{check} is given twice; keep one")
        # Nobody means so few bytes, and the unit that was meant cannot be told.
        if re.fullmatch(r"\d*\.?\d+", str(tolerance)) and 0 < float(tolerance) < KiB:
            raise MemprofileError(
                f"{check} = {tolerance} is ambiguous; add a unit: %, MiB, KiB or B"
            )
        table[check] = tolerance
    return table


def _pair(line: str) -> tuple[str, str]:
    check, equals, tolerance = line.partition("=")
    if not equals:
        raise MemprofileError(f'write each line like "peak = 5%, 16 MiB", not {line!r}')
    return check.strip(), unquoted(tolerance)


def with_setting(policy: Policy, name: str, value: Any) -> Policy:
    return _SETTINGS[name](policy, value)


def marker_options_of(item: pytest.Item | pytest.Collector, policy: Policy) -> MarkerOptions:
    """Markers apply from the module inward, so the nearest has the last word."""
    marked = MarkerOptions(policy)
    for node, marker in reversed(list(item.iter_markers_with_node("memprofile"))):
        if marker.args:
            raise MemprofileError("@pytest.mark.memprofile takes keyword arguments only")
        marked = replace(marked, policy=replace(marked.policy, marked=True))
        if "max_layer_growth" in marker.kwargs:
            marked = replace(marked, limit_stated_on="test" if node is item else "parent")
        for name, value in marker.kwargs.items():
            try:
                marked = _with_option(marked, name, value)
            except MemprofileError as error:
                raise MemprofileError(f"@pytest.mark.memprofile({name}=...): {error}") from None
    return marked


def _with_option(marked: MarkerOptions, name: str, value: Any) -> MarkerOptions:
    if name in _SETTINGS:
        return replace(marked, policy=with_setting(marked.policy, name, value))
    if name in ("enabled", "limits"):
        if not isinstance(value, bool):
            raise MemprofileError(f"use True or False, not {value!r}")
        return replace(marked, **{name: value})  # type: ignore[arg-type]
    if name == "devices":
        if type(value) is not int or value < 1:
            raise MemprofileError(f"use a whole number from 1 up, not {value!r}")
        return replace(marked, devices=value)
    known = ", ".join(("enabled", "devices", "limits", *_SETTINGS))
    raise MemprofileError(f"unknown; the marker takes {known}")


def _check_name(name: object) -> str:
    if (known := str(name).strip().lower()) not in CHECKS:
        raise MemprofileError(f"{name!r} is not a check; they are {', '.join(CHECKS)}")
    return known


def _tolerances(policy: Policy, value: object) -> Policy:
    if not isinstance(value, Mapping):
        raise MemprofileError(f'use a dict such as {{"peak": "5%"}}, not {value!r}')
    given = {_check_name(check): parse_tolerance(text) for check, text in value.items()}
    return replace(policy, tolerances={**policy.tolerances, **given})


def _disable(policy: Policy, value: object) -> Policy:
    names = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    checks = [_check_name(check) for name in names for check in str(name).replace(",", " ").split()]
    return replace(policy, disabled=tuple(sorted({*policy.disabled, *checks})))


def _max_layer_growth(policy: Policy, value: object) -> Policy:
    return replace(policy, max_layer_growth=None if value is None else parse_size(value))


def _missing_baseline(policy: Policy, value: object) -> Policy:
    if (choice := str(value).strip().lower()) not in get_args(Missing):
        raise MemprofileError(f"use auto, fail or warn, not {value!r}")
    return replace(policy, missing_baseline=cast(Missing, choice))


_SETTINGS: dict[str, Callable[[Policy, Any], Policy]] = {
    "max_layer_growth": _max_layer_growth,
    "tolerances": _tolerances,
    "disable": _disable,
    "missing_baseline": _missing_baseline,
}
