"""A forward pass under each tool, against the same pass under none.

Each tool gets a fork of one warmed-up process, since a meter cannot be taken out again. They take
short turns on one core, so that a change in the machine's speed falls on both.
"""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.speed.inside_pytest import GATED, run_as_test
from benchmarks.speed.rows import Row

sys.path.append(str(Path(__file__).parents[2] / ".tools/peers"))  # `make bench` fills it


class Workload(NamedTuple):
    title: str
    model: torch.nn.Module
    inputs: torch.Tensor
    passes: int  # in each turn
    turns: int
    forks: int
    target: float


class Tool(NamedTuple):
    enter: Callable[[Any, torch.nn.Module], Any]  # takes pytest's request and the model
    flags: tuple[str, ...] = ()
    between_passes: Callable[[Any], None] = lambda entered: None


def _nothing(request: Any, model: torch.nn.Module) -> Any:
    return contextlib.nullcontext()


def _watch(request: Any, model: torch.nn.Module) -> Any:
    return request.getfixturevalue("memprofile").watch(model)


def _mem_tracker(request: Any, model: torch.nn.Module) -> Any:
    from torch.distributed._tools.mem_tracker import MemTracker

    tracker = MemTracker()
    tracker.track_external(model)
    return tracker


def _profiler(request: Any, model: torch.nn.Module) -> Any:
    return torch.profiler.profile(profile_memory=True)


@contextlib.contextmanager
def _memray(request: Any, model: torch.nn.Module) -> Iterator[None]:
    import memray

    with tempfile.TemporaryDirectory() as folder, memray.Tracker(f"{folder}/capture.bin"):
        yield


OURS, NOISE = "memprofile.watch", "no tool again (the noise)"
TOOLS = {
    OURS: Tool(_watch, GATED),
    NOISE: Tool(_nothing),
    "memray": Tool(_memray),
    "pytest-memray": Tool(_nothing, ("-p", "pytest_memray.plugin", "--memray")),
    "torch.profiler": Tool(_profiler),
    "torch's MemTracker": Tool(_mem_tracker, (), lambda tracker: tracker.reset_mod_stats()),
}


def measure() -> Iterator[Row]:
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    tiny = transformers.GPT2Config(n_layer=6, n_embd=128, n_head=4, vocab_size=1000)
    gpt2, vit = transformers.GPT2Model(tiny), transformers.ViTModel(transformers.ViTConfig())
    for work in (
        Workload("6-layer GPT-2", gpt2.eval(), torch.arange(16)[None], 10, 10, 20, 1.05),
        Workload("ViT-base", vit.eval(), torch.rand(1, 3, 224, 224), 1, 4, 8, 1.02),
    ):
        _time_passes(work, Tool(_nothing), None)
        for name, tool in TOOLS.items():
            # A process keeps its luck with its memory's layout, so two forks give one sample.
            forks = work.forks if name in (OURS, NOISE) else 3
            ratios = [_ratio(work, tool) for _ in range(forks)]
            target = work.target if name == OURS else None
            yield Row(f"{work.title} under {name}", ratios, at_most=target)


def _ratio(work: Workload, tool: Tool) -> float:
    seconds = [0.0, 0.0]
    with _serving(work, tool) as measured, _serving(work, Tool(_nothing)) as bare:
        for turn in range(work.turns):
            for side, server in [(0, measured), (1, bare)][:: -1 if turn % 2 else 1]:
                server.send(None)
                seconds[side] += server.recv()
    return seconds[0] / seconds[1]


@contextlib.contextmanager
def _serving(work: Workload, tool: Tool) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()

    def serve(request: Any) -> None:
        with tool.enter(request, work.model) as entered:
            _time_passes(work, tool, entered)  # warms up
        with tool.enter(request, work.model) as entered:
            theirs.send(None)
            for _ in range(work.turns):
                theirs.recv()
                theirs.send(_time_passes(work, tool, entered))
            theirs.recv()  # leaving and judging must not disturb the other's last turn

    fork = multiprocessing.get_context("fork")
    server = fork.Process(target=run_as_test, args=(serve, *tool.flags), daemon=True)
    server.start()
    theirs.close()
    ours.recv()
    yield ours
    ours.send(None)
    server.join()
    if server.exitcode:
        raise RuntimeError("a tool's pytest run failed; see above")


@torch.no_grad()
def _time_passes(work: Workload, tool: Tool, entered: Any) -> float:
    began = time.perf_counter()
    for _ in range(work.passes):
        work.model(work.inputs)
        tool.between_passes(entered)
    return time.perf_counter() - began
