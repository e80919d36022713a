"""Puts random memory faults into the functions that vllm-ascend and vLLM run, and scores the gate.

Exits with 1 if a target is missed or a harmless edit raises an alarm, and with 3 if runs remain.
"""

import argparse
import math
import sys
from collections import Counter
from collections.abc import Iterable, Sequence

from benchmarks.mutate import drawing, survey
from benchmarks.mutate.campaign import Campaign, Control, OutOfRuns
from benchmarks.mutate.running import ENGINES
from benchmarks.mutate.scoring import Result, failures
from pytest_memprofile._data.sizes import format_size, parse_size

CAUGHT, NAMED = 0.99, 0.95
UNFINISHED = 3
_KINDS = {"once": "keeps once", "every": "keeps at every call", "temporary": "temporary"}
_NOT_SCORED = ("did not fire", "broke the engine")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mutate", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--mutants", type=int, default=310, help="how many to draw; a few may not fire")
    add("--temporaries", type=int, default=2, help="for each stage of each engine")
    add("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    add("--host-size", type=parse_size, default=drawing.HOST_BYTES, help="the least, on the host")
    add("--runs", type=int, default=math.inf, help="start no more engines than this")
    args = parser.parse_args()
    campaign = Campaign(args.seed, args.runs)
    try:
        ran = campaign.survey(args.engines)
        pool, in_helpers = survey.pool(ran)
        mutants = drawing.draw(pool, args.seed, args.mutants, args.temporaries, args.host_size)
        campaign.score(pool, mutants)
    except OutOfRuns:
        settled = sum(result.outcome is not None for result in campaign.results.values())
        print(f"{settled} of {args.mutants} mutants are settled. Run it again to go on.")
        return UNFINISHED
    print(
        f"Seed {args.seed}, in a dry run: {len(mutants)} mutants of the {len(pool):,} functions "
        f"that ran, in {len(campaign.trials)} runs. Left out: {in_helpers} that ran only where "
        f"vLLM inspects a model's class, and kernels. Logs: {campaign.folder}\n"
    )
    meets_targets = show_score(list(campaign.results.values()))
    return int(not (show_controls(campaign.controls) and meets_targets))


def show_score(results: Sequence[Result]) -> bool:
    scored = [result for result in results if result.outcome not in _NOT_SCORED]
    rows = {"all": scored}
    for kind, label in _KINDS.items():
        for place in ("device", "host", "device and host"):
            rows[f"{label}, {place}"] = [
                each for each in scored if each.mutant.kind == kind and _place(each) == place
            ]
    rows |= {name: [each for each in scored if each.mutant.engine == name] for name in ENGINES}
    print("| mutants | number | caught | line named |\n" + "| --- " * 4 + "|")
    for label, own in rows.items():
        if own:
            shares = (f"{count} ({count / len(own):.1%})" for count in _counts(own))
            print(f"| {label} | {len(own)} | {' | '.join(shares)} |")
    for outcome in ("survived", "unnamed", *_NOT_SCORED):
        if own := [result for result in results if result.outcome == outcome]:
            print(f"\n{outcome.capitalize()}: {len(own)}", *map(_describe, own), sep="\n")
    caught, named = _counts(scored)
    return bool(scored) and caught >= CAUGHT * len(scored) and named >= NAMED * len(scored)


def _counts(results: Iterable[Result]) -> tuple[int, int]:
    outcomes = Counter(result.outcome for result in results)
    return outcomes["named"] + outcomes["unnamed"], outcomes["named"]


def _place(result: Result) -> str:
    return " and ".join(sorted({"device" if c.on_device else "host" for c in result.calls}))


def _describe(result: Result) -> str:
    mutant = result.mutant
    kind = _KINDS[mutant.kind]
    lines = [f"- {mutant.function}: {kind}; {mutant.engine}, run {result.trial}"]
    for calls in result.calls:
        size = format_size(mutant.device_bytes if calls.on_device else mutant.host_bytes)
        where = f"{calls.process}{'' if calls.in_main_thread else ', another thread'}"
        place = "device" if calls.on_device else "host"
        lines.append(f"{where}, {calls.phase}: {calls.count:,} × {size} on the {place}")
    if verdict := result.caught_by:
        lines.append(f"{verdict.check}: {verdict.headline}")
    return "\n    ".join(lines)


def show_controls(controls: dict[str, Control]) -> bool:
    print("\n| engine | harmless edits | result |\n" + "| --- " * 3 + "|")
    are_quiet = True
    for engine, control in controls.items():
        is_quiet = control.run.engine_ran and control.run.record.outcome == "passed"
        alarms = "; ".join(f"{each.check}: {each.headline}" for each in failures(control.run))
        edits = ", ".join(f"{name} {count}" for name, count in sorted(control.edits.items()))
        print(f"| {engine} | {edits} | {'passes' if is_quiet else alarms or 'see its log'} |")
        are_quiet &= is_quiet
    return are_quiet


if __name__ == "__main__":
    sys.exit(main())
