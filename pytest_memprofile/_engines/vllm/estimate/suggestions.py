"""What would make a model fit. Arithmetic picks the candidates, and only a run confirms one."""

import math
from collections.abc import Iterable, Iterator, Sequence

from pytest_memprofile._devices.spec import MAX_VIRTUAL_DEVICES, DeviceSpec
from pytest_memprofile._engines.vllm.estimate.answer import Suggestion
from pytest_memprofile._engines.vllm.estimate.failures import STEPS
from pytest_memprofile._engines.vllm.estimate.start_up import Start, Trial
from pytest_memprofile._engines.vllm.estimate.trials import Trials
from pytest_memprofile._errors import MemprofileError

_AFTER_SIZING = [
    STEPS[name] for name in ("initialize_from_config", "compile_or_warm_up_model", "capture_model")
]
_PERCENTS_LOWER = (1, 2, 4, 8)
_MOST_LENGTHS = 4


def suggest(trials: Trials, trial: Trial, starts: Sequence[Start]) -> list[Suggestion]:
    device, tried = trial.device, list(starts)
    searches = (
        ("the longest context", "max_model_len", _lengths(tried)),
        ("the nearest budget", "gpu_memory_utilization", _fractions(device, starts)),
        ("a smaller cache", "kv_cache_memory_bytes", _cache_sizes(starts)),
        ("the fewest devices", "tensor_parallel_size", _rank_counts(device, starts)),
    )
    found = (_first_that_starts(trials, trial, tried, *search) for search in searches)
    return [suggestion for suggestion in found if suggestion]


def full_length_requests(starts: Sequence[Start]) -> float | None:
    """The stage with the least room sets it."""
    tokens = [s.figures.kv_cache_tokens for s in starts if s.figures and s.figures.kv_cache_bytes]
    length: int = starts[0].settings["max_model_len"]
    return round(min(tokens) / length, 2) if tokens else None


def free_bytes(device: DeviceSpec) -> int:
    return device.total_bytes - ((device.preset and device.preset.context_bytes) or 0)


def budget_bytes(device: DeviceSpec, start: Start) -> int:
    asked = math.ceil(device.total_bytes * start.settings["gpu_memory_utilization"])
    return min(asked, free_bytes(device)) if start.is_extensible else asked


def budget_is_too_high(device: DeviceSpec, start: Start) -> bool:
    return budget_bytes(device, start) > free_bytes(device)


def _first_that_starts(
    trials: Trials, trial: Trial, tried: list[Start], what: str, name: str, values: Iterable[float]
) -> Suggestion | None:
    """Leaves the latest run in `tried`."""
    for value in values:
        flags = [f"--{name.replace('_', '-')}", str(value)]
        try:
            stages = trials.stages(trial.but(**{name: value}), f"trying {' '.join(flags)}")
            tried[:] = starts = [start for _, start in stages]
        except MemprofileError:  # as when the model cannot be split that way
            continue
        if not any(start.failure for start in starts):
            return Suggestion(what, flags, full_length_requests(starts))
    return None


def _lengths(tried: Sequence[Start]) -> Iterator[int]:
    """Each failure gives vLLM's next estimate, since warm-up may take from the cache."""
    length = math.inf
    for _ in range(_MOST_LENGTHS):
        failed = [start.longest_context for start in tried if start.failure]
        if not all(failed):
            return
        longest = min(filter(None, failed))
        # vLLM's estimate leaves out the block that it keeps back.
        length = longest if longest < length else (int(length) - 1) // 1024 * 1024
        if length:
            yield length


def _cache_sizes(starts: Sequence[Start]) -> Iterator[int]:
    if starts[0].is_cache_given and any(start.ran_out_while in _AFTER_SIZING for start in starts):
        yield from (starts[0].available_bytes * tenths // 10 for tenths in (9, 8, 6, 3))


def _fractions(device: DeviceSpec, starts: Sequence[Start]) -> Iterator[float]:
    percent = starts[0].settings["gpu_memory_utilization"] * 100
    highest = 100 * free_bytes(device) // device.total_bytes
    ran_out_late = any(start.ran_out_while in _AFTER_SIZING for start in starts)
    if starts[0].is_cache_given:
        return
    if ran_out_late or budget_is_too_high(device, starts[0]):
        lower = (min(math.ceil(percent), highest + 1) - step for step in _PERCENTS_LOWER)
        yield from (value / 100 for value in lower if value > 0)
        return
    lacking = max(start.request_bytes - start.available_bytes for start in starts)
    needed = math.ceil(percent + 100 * lacking / device.total_bytes)
    if lacking > 0:
        yield from (value / 100 for value in (needed, needed + 1, needed + 4) if value <= highest)


def _rank_counts(device: DeviceSpec, starts: Sequence[Start]) -> Iterator[int]:
    """Those that divide the heads, less any that cannot hold their share of the weights."""
    settings, heads = starts[0].settings, starts[0].attention_heads
    now, budget = settings["tensor_parallel_size"], budget_bytes(device, starts[0])
    if budget_is_too_high(device, starts[0]):
        return
    weights = now * max(start.figures.weights_bytes for start in starts if start.figures)
    for ranks in range(now + 1, MAX_VIRTUAL_DEVICES + 1):
        if heads % ranks == 0 and weights / ranks < budget:
            yield ranks
