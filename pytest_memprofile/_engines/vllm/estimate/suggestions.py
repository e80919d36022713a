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


def suggest(trials: Trials, trial: Trial, starts: Sequence[Start]) -> list[Suggestion]:
    searches = (
        ("the longest context", "max_model_len", _lengths(starts)),
        ("another budget", "gpu_memory_utilization", _fractions(trial.device, starts)),
        ("the fewest devices", "tensor_parallel_size", _rank_counts(trial.device, starts)),
    )
    found = (_first_that_starts(trials, trial, *search) for search in searches)
    return [suggestion for suggestion in found if suggestion]


def full_length_requests(starts: Sequence[Start]) -> float | None:
    """The stage with the least room sets it."""
    tokens = [s.figures.kv_cache_tokens for s in starts if s.figures and s.figures.kv_cache_bytes]
    length: int = starts[0].settings["max_model_len"]
    return round(min(tokens) / length, 2) if tokens else None


def free_bytes(device: DeviceSpec) -> int:
    return device.total_bytes - ((device.preset and device.preset.context_bytes) or 0)


def _first_that_starts(
    trials: Trials, trial: Trial, what: str, name: str, values: Iterable[float]
) -> Suggestion | None:
    for value in values:
        flags = [f"--{name.replace('_', '-')}", str(value)]
        try:
            stages = trials.stages(trial.but(**{name: value}), f"trying {' '.join(flags)}")
            starts = [start for _, start in stages]
        except MemprofileError:  # as when the model cannot be split that way
            continue
        if not any(start.failure for start in starts):
            return Suggestion(what, flags, full_length_requests(starts))
    return None


def _lengths(starts: Sequence[Start]) -> Iterator[int]:
    """vLLM's estimate leaves out the block that it keeps back, so a shorter one is tried too."""
    failed = [start.longest_context for start in starts if start.failure]
    if all(failed):
        longest = min(filter(None, failed))
        yield from dict.fromkeys(filter(None, (longest, (longest - 1) // 1024 * 1024)))


def _fractions(device: DeviceSpec, starts: Sequence[Start]) -> Iterator[float]:
    percent = starts[0].settings["gpu_memory_utilization"] * 100
    highest = 100 * free_bytes(device) // device.total_bytes
    if percent > highest or any(start.ran_out_while in _AFTER_SIZING for start in starts):
        lower = (min(math.ceil(percent), highest + 1) - step for step in _PERCENTS_LOWER)
        yield from (value / 100 for value in lower if value > 0)
        return
    lacking = max(start.request_bytes - start.available_bytes for start in starts)
    needed = math.ceil(percent + 100 * lacking / device.total_bytes)
    if lacking > 0:
        yield from (value / 100 for value in (needed, needed + 1) if value <= highest)


def _rank_counts(device: DeviceSpec, starts: Sequence[Start]) -> Iterator[int]:
    """Those that divide the heads, less any that cannot hold their share of the weights."""
    settings, heads = starts[0].settings, starts[0].attention_heads
    now, budget = settings["tensor_parallel_size"], settings["gpu_memory_utilization"]
    if budget * device.total_bytes > free_bytes(device):
        return
    weights = now * max(start.figures.weights_bytes for start in starts if start.figures)
    for ranks in range(now + 1, MAX_VIRTUAL_DEVICES + 1):
        if heads % ranks == 0 and weights / ranks < budget * device.total_bytes:
            yield ranks
