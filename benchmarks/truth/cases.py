"""Turns a logged start-up into a question, for the nearest release that installs."""

import dataclasses
import re
import sys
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
# Each serves the logs from that release on.
_ENVIRONMENTS = {
    "ascend": {(0, 0): ".venv-ascend", (0, 35): ".venv-ascend-newest"},  # has no V1 runner
    "nvidia": {(0, 0): ".venv", (0, 32): ".venv-newest"},
}
# Defaults of vLLM's that were off before that release.
_OFF_BEFORE = {
    "nvidia": {
        "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS": (0, 21),
        "VLLM_USE_V2_MODEL_RUNNER": (0, 27),
    },
    "ascend": {},
}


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
    flags = flags_of(case)
    if case["vendor"] == "nvidia" and _ENVIRONMENTS["nvidia"][0, 32] in engine_of(case)[0]:
        flags += ["--no-enable-extensible-kv-cache"] * (_release(case) < (0, 35))
    return Question((f"./{case['config']}", *flags), device, suggest=False)


def engine_of(case: Case) -> tuple[str, dict[str, str]]:
    """The interpreter to use, and its variables."""
    release, folders = _release(case), _ENVIRONMENTS[case["vendor"]]
    by_nearness = sorted(folders, key=lambda first: (first > release, -first[1]))
    pythons = (ROOT / folders[first] / "bin/python" for first in by_nearness)
    python = next((str(python) for python in pythons if python.exists()), sys.executable)
    defaults = _OFF_BEFORE[case["vendor"]] if case["engine_version"] else {}
    off = {name: "0" for name, since in defaults.items() if release < since}
    return python, off | case.get("env", {})


def _release(case: Case) -> tuple[int, ...]:
    return tuple(map(int, (case["engine_version"] or "0.0").split(".")[:2]))
