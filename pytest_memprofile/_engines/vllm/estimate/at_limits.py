"""What an engine that has started can serve: how many requests at once, and whether its worst."""

from collections.abc import Iterable
from typing import Any

from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.steps import gaps_in, held_at, measured_steps, step_name
from pytest_memprofile._engines.vllm import releases
from pytest_memprofile._engines.vllm.estimate.answer import WorstRequest


def requests_at_once(core: Any, lengths: Iterable[int]) -> dict[int, int]:
    """Of those lengths that are shorter than its longest."""
    config, cache = core.vllm_config, core.scheduler.kv_cache_config
    return {
        length: int(releases.requests_held(config, cache, cache.num_blocks - 1, length))
        for length in lengths  # vLLM keeps one block back
        if length < config.model_config.max_model_len and cache.kv_cache_groups
    }


def result(profile: Profile) -> tuple[WorstRequest | None, dict[str, str]]:
    """The worst request, and what could not be exercised."""
    workload = profile.workload
    assert workload is not None
    steps = list(measured_steps(workload))
    if not steps:
        return None, gaps_in(workload)
    scenario, step = max(steps, key=lambda each: (each[0].out_of_memory, each[1].peak_bytes >> 20))
    held, total = held_at(profile, step), profile.device_info.total_bytes
    worst = WorstRequest(
        step=step_name(scenario, step),
        survives=not scenario.out_of_memory,
        spare_bytes=total - held - profile.graph_bytes - profile.driver_bytes,
        over_budget_bytes=held - (profile.budget_bytes or total),
        code=scenario.code,
    )
    return worst, gaps_in(workload)
