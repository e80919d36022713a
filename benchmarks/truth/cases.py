"""Turns a logged start-up into a question."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from pytest_memprofile._data.sizes import GiB
from pytest_memprofile._devices.presets import PRESETS
from pytest_memprofile._devices.spec import parse_device
from pytest_memprofile._engines.vllm.estimate.answer import Question

ROOT = Path(__file__).resolve().parents[2]
Case = dict[str, Any]

_SETTINGS = (
    *("dtype", "quantization", "tensor_parallel_size", "gpu_memory_utilization"),
    *("max_model_len", "max_num_batched_tokens", "max_num_seqs"),
)
_USUAL_PRESETS = {"ascend": "910b3", "nvidia": "h100"}


def known_preset(case: Case) -> str | None:
    """By name, or else the vendor's preset that is nearest in size."""
    presets = {name: p for name, p in PRESETS.items() if p.vendor == case["vendor"]}
    words = re.findall(r"\w+", (case["device"] or "").lower())
    named = [name for name in presets if name in (*words, "".join(words))]
    if not (named or case["total_gib"]):
        return None
    total = (case["total_gib"] or 0) * GiB
    return min(named or presets, key=lambda name: abs(presets[name].total_bytes - total))


def knows_budget(case: Case) -> bool:
    """The Ascend cards of these logs differ by less than the target."""
    has_size = case["vendor"] == "ascend" or known_preset(case) is not None
    return has_size and case["gpu_memory_utilization"] is not None


def flags_of(case: Case) -> list[str]:
    stated = [f"--{key.replace('_', '-')}={case[key]}" for key in _SETTINGS if case.get(key)]
    flags = case.get("vllm_args") or [*stated, *["--enforce-eager"] * bool(case["enforce_eager"])]
    return [flag.replace('"model":"', '"model":"./') for flag in flags]  # a draft's folder


def question_of(case: Case) -> Question:
    """Its folders are relative to the configs."""
    preset = known_preset(case) or _USUAL_PRESETS[case["vendor"]]
    device = parse_device(f"virtual:{preset}", dry_run=True)
    if case["total_gib"]:
        device = dataclasses.replace(device, total_bytes=round(case["total_gib"] * GiB))
    is_warm = "cache_of" in case or "warm compile cache" in case.get("note", "").lower()
    command = f"./{case['config']}", *flags_of(case)
    return Question(command, device, suggest=False, warm_cache=is_warm, limits=False)
