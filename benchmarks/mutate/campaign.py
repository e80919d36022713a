"""The runs of one seed, in order. Each is stored as it ends, and is not made again."""

import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from benchmarks.mutate import drawing, harmless, scoring, source, survey
from benchmarks.mutate.drawing import Mutant
from benchmarks.mutate.running import RESULTS, TESTS, Run, gate, released, releases
from benchmarks.mutate.scoring import Result, Trial
from pytest_memprofile._compiler import fingerprint
from tests.project import ROOT

T = TypeVar("T")

_HARMLESS_DRAWN = 100


class OutOfRuns(Exception):
    pass


@dataclass(frozen=True)
class Control:
    """A run with harmless edits only."""

    edits: dict[str, int]
    run: Run


class Campaign:
    def __init__(self, seed: int, runs: float) -> None:
        self._seed, self._runs_left = seed, runs
        self._of_survey = RESULTS / f"survey-{fingerprint([TESTS], releases())}"
        self._of_plugin = RESULTS / f"{plugin_commit()}-{fingerprint([TESTS], releases())[:4]}"
        self._baselines = self._of_plugin / "baselines"
        self.folder = self._of_plugin / f"seed-{seed}"
        self.controls: dict[str, Control] = {}
        self.results: dict[int, Result] = {}
        self.trials: list[Trial] = []

    def survey(self, engines: Sequence[str]) -> dict[str, survey.Ran]:
        folder = self._of_survey
        return {
            engine: self._once(folder / engine, survey.Ran, partial(survey.survey, engine, folder))
            for engine in engines
        }

    def score(self, pool: drawing.Survey, mutants: Sequence[Mutant]) -> None:
        self._hold_to(mutants)
        self.results = {mutant.number: Result(mutant) for mutant in mutants}
        recorded = {}
        for engine in sorted({mutant.engine for mutant in mutants}):
            name = self._of_plugin / engine
            recorded[engine] = self._once(name, Run, partial(self._record, engine, name))
            name = self.folder / f"harmless-{engine}"
            control = partial(self._control, engine, name, pool, recorded[engine])
            self.controls[engine] = self._once(name, Control, control)
        while group := scoring.next_group(self.results.values()):
            name = self.folder / f"run-{len(self.trials) + 1}"
            trial = self._once(name, Trial, partial(self._try, group, name, recorded))
            self.trials.append(trial)
            control_run = self.controls[self.results[min(trial.lines)].mutant.engine].run
            alarms = {verdict.check for verdict in scoring.failures(control_run)}
            scoring.settle(self.results, trial, len(self.trials), alarms)

    def _hold_to(self, mutants: Sequence[Mutant]) -> None:
        file, drawn = self.folder / "mutants.json", msgspec.json.encode(mutants)
        if file.exists() and file.read_bytes() != drawn:
            raise SystemExit(f"{self.folder} has runs of other mutants; use another seed")
        self.folder.mkdir(parents=True, exist_ok=True)
        file.write_bytes(drawn)

    def _once(self, name: Path, kind: type[T], run: Callable[[], T]) -> T:
        file = name.with_suffix(".json")
        if not file.exists():
            if self._runs_left < 1:
                raise OutOfRuns
            self._runs_left -= 1
            began = time.monotonic()
            name.with_suffix(".part").write_bytes(msgspec.json.encode(run()))
            name.with_suffix(".part").replace(file)
            print(f"{name.relative_to(RESULTS)}: {time.monotonic() - began:.0f} s", file=sys.stderr)
        return msgspec.json.decode(file.read_bytes(), type=kind)

    def _record(self, engine: str, name: Path) -> Run:
        log = name.with_suffix(".log")
        run = gate(engine, log, self._baselines, {}, records=True)
        if not run.engine_ran or run.record.outcome != "passed":
            raise SystemExit(f"the {engine} engine could not be recorded; see {log}")
        return run

    def _control(self, engine: str, name: Path, pool: drawing.Survey, recorded: Run) -> Control:
        """Functions drawn at random, and each that the baseline can name."""
        chance, profile = random.Random(f"{self._seed} {engine}"), recorded.profile
        ran = sorted(function for function in pool if engine in pool[function])
        places = {":".join(n.split(": ")[:2]) for n in (*profile.places, *profile.workload.places)}
        allocating = [each for each in ran if f"{each.file}:{each.name}" in places]
        chosen = {*chance.sample(ran, _HARMLESS_DRAWN), *allocating}
        files, edits = {}, Counter[str]()
        for file in sorted({*source.ALWAYS_CHANGED, *(function.file for function in chosen)}):
            lines = {function.line for function in chosen if function.file == file}
            text, made = harmless.edited(released(file), lines, chance)
            files[file] = source.mutated(file, text, {})  # with all that comes with a mutant
            edits += made
        return Control(edits, gate(engine, name.with_suffix(".log"), self._baselines, files))

    def _try(self, group: Sequence[Mutant], name: Path, recorded: dict[str, Run]) -> Trial:
        engine, files, lines = group[0].engine, {}, {mutant.number: [] for mutant in group}
        for file in {*source.ALWAYS_CHANGED, *(mutant.function.file for mutant in group)}:
            numbers = {m.function.line: m.number for m in group if m.function.file == file}
            files[file] = source.mutated(file, released(file), numbers)
            for number, line in source.allocating_lines(file, files[file]):
                lines[number].append(line)
        rises = drawing.rises_of(recorded[engine].profile)
        log, slots = name.with_suffix(".log"), len(self.results)
        run = gate(engine, log, self._baselines, files, slots=slots, mutants=group, rises=rises)
        return Trial(lines, run)


def plugin_commit() -> str:
    """The last that changed the plugin, with a mark of any changes since."""

    def git(*arguments: str) -> str:
        command = ["git", *arguments, "--", "pytest_memprofile"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout

    commit, changes = git("log", "-1", "--format=%h").strip(), git("diff", "HEAD")
    return f"{commit}+{fingerprint((), changes)[:6]}" if changes else commit
