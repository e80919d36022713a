"""The question and the answer, and the answer as text and as JSON."""

import dataclasses
import json
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pytest_memprofile._data.sizes import GiB
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._printable import log_line

_SIZES = {
    "weights_bytes": "weights",
    "activation_bytes": "activation",
    "outside_torch_bytes": "outside torch",
    "graph_bytes": "graphs",
    "kv_cache_bytes": "KV cache",
}
_WRAPPER = textwrap.TextWrapper(100, subsequent_indent="  ", break_on_hyphens=False)


@dataclass(frozen=True)
class Question:
    command: tuple[str, ...]  # what would follow `vllm serve`
    device: DeviceSpec
    offline: bool = False  # take the batch defaults of `vllm.LLM`, not those of `vllm serve`
    suggest: bool = True
    warm_cache: bool = False  # an earlier start has left the compiled model
    limits: bool = True  # send it the gate's workload
    lengths: tuple[int, ...] = (1024, 4096, 32768)  # of requests, to say how many fit at once


@dataclass(frozen=True)
class Rank:
    rank: int
    weights_bytes: int
    activation_bytes: int  # the profile run's peak over what was held before it
    outside_torch_bytes: int
    kv_cache_bytes: int  # what the budget leaves for it
    kv_cache_tokens: int
    graph_bytes: int | None = None  # None if start-up did not get that far, or left them out


@dataclass(frozen=True)
class Suggestion:
    """Flags with which start-up ran to its end."""

    what: str
    flags: list[str]
    full_length_requests: float | None


@dataclass(frozen=True)
class WorstRequest:
    """The highest step of the gate's workload."""

    step: str
    survives: bool  # no request ran it out of memory
    spare_bytes: int  # of the device
    over_budget_bytes: int  # negative if it stays within
    code: str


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
    full_length_requests: float | None = None  # that the KV cache of one replica holds at once
    requests_at_once: dict[int, int] = field(default_factory=dict)  # the same, by their length
    worst_request: WorstRequest | None = None
    not_exercised: dict[str, str] = field(default_factory=dict)  # with the reason
    stated: dict[str, str] = field(default_factory=dict)  # the source of each figure not measured
    suggestions: list[Suggestion] | None = None  # None if none were looked for


def as_json(estimate: Estimate) -> str:
    answer = dataclasses.asdict(estimate)
    first = {key: value for key, value in answer["ranks"][0].items() if key != "rank"}
    return json.dumps({"format": 1, "mode": "dry_run", **first, **answer}, indent=2)


def as_text(estimate: Estimate) -> str:
    device = f"{estimate.device} ({estimate.device_bytes / GiB:.2f} GiB)"
    if len(estimate.ranks) > 1:
        device = f"{len(estimate.ranks)} × {device}"
    verdict = f"fits on {device}" if estimate.fits else f"does not fit on {device}"
    settings = ", ".join(f"{key}={value}" for key, value in estimate.settings.items() if value)
    remarks = [
        *(f"* {_SIZES[key].capitalize()}: {source}" for key, source in estimate.stated.items()),
        f"Budget {estimate.budget_bytes / GiB:.2f} GiB per device; {settings}.",
        f"Measured in a dry run of {estimate.worker}, not on hardware.",
        *estimate.notes,
    ]
    paragraphs = [
        [f"{estimate.model} {verdict}" + (f": {estimate.reason}" if estimate.reason else "")],
        _table(estimate),
        [*_what_fits(estimate)],
        [line for text in _at_its_limits(estimate) for line in _WRAPPER.wrap(text)],
        [line for remark in remarks for line in _WRAPPER.wrap(remark)],
    ]
    return "\n\n".join("\n".join(map(log_line, lines)) for lines in paragraphs if lines)


def _table(estimate: Estimate) -> list[str]:
    """Like ranks share a row."""
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank in estimate.ranks:
        sizes = (getattr(rank, key) for key in _SIZES)
        cells = ("-" if size is None else f"{size / GiB:.2f} GiB" for size in sizes)
        alike.setdefault((*cells, f"{rank.kv_cache_tokens:,}"), []).append(rank.rank)
    titles = (title + "*" * (key in estimate.stated) for key, title in _SIZES.items())
    rows = [("rank", *titles, "tokens"), *((_ranges(n), *cells) for cells, n in alike.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def _ranges(numbers: list[int]) -> str:
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def _what_fits(estimate: Estimate) -> Iterator[str]:
    if estimate.full_length_requests is not None:
        length = estimate.settings["max_model_len"]
        each = " in each replica" * (estimate.settings["data_parallel_size"] > 1)
        requests = _requests(estimate.full_length_requests)
        yield f"Its KV cache holds {requests} of {length:,} tokens at once{each}."
    if shorter := [
        f"{n:,} requests of {length:,} tokens" for length, n in estimate.requests_at_once.items()
    ]:
        most = estimate.settings["max_num_seqs"]
        is_capped = max(estimate.requests_at_once.values()) > most
        capped = f", though max_num_seqs runs only {most:,}" if is_capped else ""
        yield f"Or it holds {', or '.join(shorter)}{capped}."
    if estimate.suggestions:
        yield "It starts with any one of these, each confirmed by a run:"
        width = max(len(shlex.join(s.flags)) for s in estimate.suggestions)
        for s in estimate.suggestions:
            holds = s.full_length_requests and f"; holds {_requests(s.full_length_requests)}"
            yield f"  {shlex.join(s.flags):<{width}}  {s.what}{holds or ''}"
    elif estimate.suggestions is not None:
        yield "No one change of context, budget or tensor parallel size was found that starts it."


def _at_its_limits(estimate: Estimate) -> Iterator[str]:
    if worst := estimate.worst_request:
        side = "past" if worst.over_budget_bytes > 0 else "within"
        budget = f"{abs(worst.over_budget_bytes) / GiB:.2f} GiB {side} its budget"
        if worst.survives:
            spare = f"{worst.spare_bytes / GiB:.2f} GiB of the device to spare"
            yield f"It survives its worst request, with {spare}: {worst.step}, {budget}."
        else:
            yield (
                f"It does not survive its worst request: {worst.step} runs out of memory, at "
                f"least {budget}. Lower --gpu-memory-utilization or --max-num-batched-tokens."
            )
    yield from (f"Not exercised, {what}: {why}." for what, why in estimate.not_exercised.items())


def _requests(count: float) -> str:
    return f"{int(count):,} full-length request{'s' * (int(count) != 1)}"
