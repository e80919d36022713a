"""Runs each start-up in a fork of this process, so that vLLM is imported once for them all."""

import dataclasses
import gc
import multiprocessing
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from pytest_memprofile._engines.vllm.estimate.failures import explain
from pytest_memprofile._engines.vllm.estimate.start_up import Enter, Progress, Start, StartUp, Trial
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._simulation.refusals import take_refusals

_YOUNG_OBJECTS = 50_000


@dataclasses.dataclass(frozen=True)
class Trials:
    enter: Enter
    scratch: Path
    progress: Progress
    verbose: bool = False

    def stages(self, trial: Trial, title: str = "") -> Iterator[tuple[Trial, Start]]:
        """The ranks of one pipeline stage are alike, so its first stands for them."""
        count = trial.arguments.pipeline_parallel_size
        for stage in range(max(count, 1)):
            staged = dataclasses.replace(trial, stage=stage)
            name = f"stage {stage + 1} of {count}" if count > 1 else ""
            yield staged, self.run(staged, ", ".join(filter(None, (title, name))))

    def run(self, trial: Trial, title: str) -> Start:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=self._answer, args=(trial, title, theirs))
        process.start()
        theirs.close()
        try:
            answer: Start | str = ours.recv()
        except EOFError:
            process.join()
            answer = (
                f"the engine's process died with status {process.exitcode}; --verbose shows "
                "vLLM's log up to there. Status -9 usually means that the host ran out of memory"
            )
        finally:
            process.kill()  # an engine's shutdown takes seconds, and frees nothing of ours
            process.join()
        if refusals := take_refusals(trial.device):  # an engine may have swallowed the error
            answer = refusals[0]
        if isinstance(answer, str):
            raise MemprofileError(answer)
        return answer

    def _answer(self, trial: Trial, title: str, parent: Connection) -> None:
        def progress(step: str) -> None:
            self.progress(f"{title}: {step}" if title else step)

        gc.freeze()  # or each of vLLM's collections would go through all that was imported
        gc.set_threshold(_YOUNG_OBJECTS)
        try:
            parent.send(StartUp(trial, progress).run(self.enter, self.scratch))
        except Exception as error:
            if self.verbose:
                traceback.print_exc()
            parent.send(explain(error, trial.arguments.model))
