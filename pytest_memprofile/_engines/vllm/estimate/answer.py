"""The question and the answer, and the answer as text and as JSON."""

import dataclasses
import json
import textwrap
from dataclasses import dataclass, field
from typing import Any

from pytest_memprofile._data.sizes import GiB, format_size
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._printable import log_line

_COLUMNS = ("rank", "weights", "activation", "outside torch", "KV cache", "tokens")
_WRAPPER = textwrap.TextWrapper(100, subsequent_indent="  ", break_on_hyphens=False)


@dataclass(frozen=True)
class Question:
    model: str
    device: DeviceSpec
    engine_args: dict[str, Any] = field(default_factory=dict)
    offline: bool = False  # take the batch defaults of `vllm.LLM`, not those of `vllm serve`


@dataclass(frozen=True)
class Rank:
    rank: int
    weights_bytes: int
    activation_bytes: int  # the profile run's peak over what was held before it
    outside_torch_bytes: int
    kv_cache_bytes: int  # what the budget leaves for it
    kv_cache_tokens: int


@dataclass(frozen=True)
class Estimate:
    model: str
    device: str
    device_bytes: int
    budget_bytes: int
    fits: bool
    reason: str | None  # why it does not
    worker: str
    settings: dict[str, Any]  # as vLLM resolved them
    ranks: list[Rank]
    notes: list[str]


def as_json(estimate: Estimate) -> str:
    answer = dataclasses.asdict(estimate)
    first = {key: value for key, value in answer["ranks"][0].items() if key != "rank"}
    return json.dumps({"format": 1, "mode": "dry_run", **first, **answer}, indent=2)


def as_text(estimate: Estimate) -> str:
    device = f"{estimate.device} ({estimate.device_bytes / GiB:.2f} GiB)"
    if len(estimate.ranks) > 1:
        device = f"{len(estimate.ranks)} × {device}"
    verdict = f"fits on {device}" if estimate.fits else f"does not fit on {device}"
    rows = [_COLUMNS, *(_cells(*dataclasses.astuple(rank)) for rank in estimate.ranks)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    settings = ", ".join(f"{key}={value}" for key, value in estimate.settings.items() if value)
    remarks = [
        f"Budget {format_size(estimate.budget_bytes)} per device; {settings}.",
        f"From a dry run of {estimate.worker}, not from hardware.",
        *estimate.notes,
    ]
    lines = [
        f"{estimate.model} {verdict}" + (f": {estimate.reason}" if estimate.reason else ""),
        "",
        *("  ".join(map(str.rjust, row, widths)) for row in rows),
        "",
        *(line for remark in remarks for line in _WRAPPER.wrap(remark)),
    ]
    return "\n".join(map(log_line, lines))


def _cells(rank: int, *figures: int) -> tuple[str, ...]:
    *sizes, tokens = figures
    return str(rank), *(f"{size / GiB:.2f} GiB" for size in sizes), f"{tokens:,}"
