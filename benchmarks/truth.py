"""Holds the dry run against start-up figures that engines logged on real devices.

    python -m benchmarks.truth [--cases FILE] [ID ...]

Ascend cases use vllm-ascend's worker if .venv-ascend is built, and logs of the V2 model runner use
the newest vLLM if .venv-newest is. Exits with 1 if a figure is within its target in fewer than nine
in ten of the cases that logged it and are not marked doubtful.
"""

import argparse
import dataclasses
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.forked import Outcome, ask
from pytest_memprofile._data.sizes import GiB, MiB
from pytest_memprofile._devices.presets import PRESETS
from pytest_memprofile._devices.spec import parse_device
from pytest_memprofile._engines.vllm.estimate.answer import Question

ROOT = Path(__file__).resolve().parent.parent
Case = dict[str, Any]


class Figure(NamedTuple):
    title: str
    predicted: str
    logged: str
    share: float
    floor_gib: float = 0


FIGURES = (
    Figure("weights", "weights_bytes", "weights_gib", 0.01),
    Figure("activation", "activation_bytes", "activation_gib", 0.15, 64 * MiB / GiB),
    Figure("KV cache", "kv_cache_bytes", "kv_gib", 0.02),
)
SETTINGS = (
    "dtype",
    "quantization",
    "tensor_parallel_size",
    "gpu_memory_utilization",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "enforce_eager",
)
V2_RUNNER_FROM = (0, 27)  # the default for dense models on CUDA by this release
USUAL_PRESETS = {"ascend": "910b3", "nvidia": "h100"}
CAUSES = {
    "rtx4090-qwen3-8b-warm": (
        "that engine took a 0.43 GiB estimate of its CUDA graphs from the KV cache, which shapes "
        "cannot give. The preset's memory outside torch, an H100's, hides about half of that."
    ),
    "rtx4090-qwen3-8b-cold": (
        "as with a warm cache, and compiling added about 1 GiB to the logged peak."
    ),
    "910b4-qwen3-8b-eager": (
        "vllm-ascend 0.11 charged the engine all of the device's memory outside torch, and a KV "
        "connector was running; the log does not say how much either took."
    ),
}


def preset_of(case: Case) -> str:
    """By name, or else the vendor's preset that is nearest in size, or else its usual one."""
    if not case["device"] and not case["total_gib"]:
        return USUAL_PRESETS[case["vendor"]]
    presets = {name: p for name, p in PRESETS.items() if p.vendor == case["vendor"]}
    words = (case["device"] or "").lower().split()
    named = [name for name in presets if name in (*words, "".join(words))]
    total = (case["total_gib"] or 0) * GiB
    return min(named or presets, key=lambda name: abs(presets[name].total_bytes - total))


def question_of(case: Case, configs: Path) -> Question:
    device = parse_device(f"virtual:{preset_of(case)}", dry_run=True)
    if case["total_gib"]:
        device = dataclasses.replace(device, total_bytes=round(case["total_gib"] * GiB))
    settings = {name: case[name] for name in SETTINGS if case.get(name) is not None}
    return Question(str(configs / case["config"]), device, settings)


def engine_of(case: Case) -> tuple[str, str]:
    """The interpreter to use, and the value of VLLM_USE_V2_MODEL_RUNNER."""
    release = tuple(map(int, (case["engine_version"] or "0.0").split(".")[:2]))
    v2 = case["vendor"] == "nvidia" and release >= V2_RUNNER_FROM
    environment = ".venv-ascend" if case["vendor"] == "ascend" else ".venv-newest" if v2 else None
    python = ROOT / str(environment) / "bin/python"
    return str(python) if environment and python.exists() else sys.executable, str(int(v2))


def compare(case: Case, outcome: Outcome, figure: Figure) -> tuple[str, bool | None]:
    """The table's cell, and whether it is within the target: None if nothing was logged."""
    logged = case[figure.logged]
    if outcome.estimate is None:
        return "error", None if logged is None else False
    predicted = getattr(outcome.estimate.ranks[0], figure.predicted) / GiB
    if logged is None:
        return f"{predicted:.2f} / not logged", None
    within = abs(predicted - logged) <= max(figure.share * logged, figure.floor_gib)
    cell = f"{predicted:.2f} / {logged:.2f} ({predicted / logged - 1:+.1%})"
    return cell if within else f"**{cell}**", within


def report(cases: list[Case], outcomes: dict[str, Outcome]) -> bool:
    print("GiB, predicted by a dry run / logged on hardware. Bold misses its target.\n")
    print(f"| case | worker | {' | '.join(figure.title for figure in FIGURES)} |")
    print("| --- " * (2 + len(FIGURES)) + "|")
    scores: dict[str, list[bool]] = defaultdict(list)
    misses = []
    for case in cases:
        outcome = outcomes[case["id"]]
        cells, results = zip(*(compare(case, outcome, figure) for figure in FIGURES), strict=True)
        name = case["id"] + (" (doubtful)" if case["doubtful"] else "")
        worker = outcome.estimate.worker if outcome.estimate else ""
        print(f"| {name} | {worker} | {' | '.join(cells)} |")
        for figure, within in zip(FIGURES, results, strict=True):
            if within is not None and not case["doubtful"]:
                scores[figure.title].append(within)
        if False in results:
            misses.append(f"- {name}: {outcome.error or CAUSES.get(case['id'], 'cause not known')}")
    tally = ", ".join(f"{title} {sum(hits)} of {len(hits)}" for title, hits in scores.items())
    print(f"\nWithin target, doubtful cases left out: {tally or 'nothing to score'}.\n")
    print("\n".join(misses))
    return all(10 * sum(hits) >= 9 * len(hits) for hits in scores.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ids", nargs="*", metavar="ID", help="only these cases")
    parser.add_argument(
        "--cases",
        type=Path,
        default=ROOT.parent / "shared/truth/cases.json",
        help="the logged figures, with the models' folders in configs/ beside the file",
    )
    args = parser.parse_args()
    if not args.cases.is_file():
        parser.error(f"there is no {args.cases}; name the logged figures with --cases")
    cases = json.loads(args.cases.read_text(encoding="utf-8"))
    if unknown := set(args.ids) - {case["id"] for case in cases}:
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    cases = [case for case in cases if not args.ids or case["id"] in args.ids]

    groups: dict[tuple[str, str, str], list[Case]] = defaultdict(list)
    for case in cases:
        chip = preset_of(case) if case["vendor"] == "ascend" else ""  # vllm-ascend imports for one
        groups[(*engine_of(case), chip)].append(case)
    outcomes: dict[str, Outcome] = {}
    for (python, v2, _), group in groups.items():
        questions = [question_of(case, args.cases.resolve().parent / "configs") for case in group]
        answers = ask(questions, python, VLLM_USE_V2_MODEL_RUNNER=v2)
        outcomes.update(zip((case["id"] for case in group), answers, strict=True))
    return 0 if report(cases, outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
