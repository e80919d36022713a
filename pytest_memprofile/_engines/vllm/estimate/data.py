"""The question and the answer."""

from dataclasses import dataclass, field
from typing import Any

from pytest_memprofile._devices.spec import DeviceSpec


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
