"""Finds the line of Python that is making an allocation."""

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., int])

_OURS = f"{Path(__file__).parent.parent}{os.sep}"
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_PYTHON = f"{sysconfig.get_path('stdlib')}{os.sep}"
_INSTALLED = f"-packages{os.sep}"
_PARTS_OF_TORCH = re.compile(r"/(torch_npu|torchair|npugraph_ex)/")
# Compilers' caches, and files that are named by a hash or by `tempfile`.
_GENERATED = re.compile(
    r"/(torchinductor_[^/]*|torch_compile_cache|torch_aot_compile|\.torchair_cache|\.triton)/"
    r"|/[^/]*([a-z2-7]{40}|[0-9a-f]{16})[^/]*$|/tmp\w{8}\.py$"
)


class Frame(NamedTuple):
    filename: str
    line: int
    function: str


class Site(NamedTuple):
    """The innermost frame of the user's or the engine's code, and the next one out."""

    frame: Frame
    caller: Frame | None = None

    @property
    def line(self) -> str:
        return describe_line(*self.frame)


# By the name of a compiler's generated code, and its line: the frames that were traced for it.
generated_from: dict[str, dict[int, list[Frame]]] = {}


def is_library_code(filename: str) -> bool:
    """Whether code in this file allocates only on its caller's behalf."""
    if filename.startswith((_OURS, _TORCH, "<frozen")) or filename.endswith("contextlib.py"):
        return True
    return _PARTS_OF_TORCH.search(filename.rpartition("-packages")[2]) is not None


@functools.lru_cache(maxsize=4096)
def can_be_a_site(filename: str) -> bool:
    """Whether someone wrote this file, and it has the same name in the next run."""
    if not filename.endswith(".py") or is_library_code(filename) or _GENERATED.search(filename):
        return False
    return _INSTALLED in filename or not filename.startswith(_PYTHON)


def site_among(frames: Iterable[tuple[str, int, str]]) -> Site | None:
    """The frames come innermost first."""
    first = None
    for filename, line, function in _as_written(frames) if generated_from else frames:
        if not can_be_a_site(filename) or function == "__torch_function__":
            continue
        if first is None:
            first = Frame(filename, line, function)
        elif (filename, line) != first[:2]:  # before 3.12, a comprehension has a frame
            return Site(first, Frame(filename, line, function))
    return first and Site(first)


def _as_written(frames: Iterable[tuple[str, int, str]]) -> Iterable[tuple[str, int, str]]:
    for frame in frames:
        if frame[0] in generated_from:
            yield from generated_from[frame[0]].get(frame[1], ())
        else:
            yield frame


@functools.lru_cache(maxsize=4096)
def describe_line(filename: str, line: int, function: str) -> str:
    return f"{short_path(filename)}:{line} in {function}"


@functools.lru_cache(maxsize=1024)
def short_path(filename: str) -> str:
    _, installed, inside = filename.rpartition(_INSTALLED)
    return inside if installed else filename.removeprefix(f"{Path.cwd()}{os.sep}")


def never_compiled(function: _Function) -> _Function:
    """An allocation between two compiled graphs would otherwise have torch.compile trace it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class SiteTable:
    """Numbers sites, so that native code can tag a block with one. 0 is no site."""

    def __init__(self) -> None:
        self._numbers: dict[Site | None, int] = {None: 0}
        self._sites: list[Site | None] = [None]

    def site(self, number: int) -> Site | None:
        return self._sites[number]

    @never_compiled
    def number_of_caller(self) -> int:
        site = site_of_caller()
        if site not in self._numbers:
            self._sites.append(site)
            self._numbers[site] = len(self._sites) - 1
        return self._numbers[site]


def site_of_caller() -> Site | None:
    return site_among(_outwards(sys._getframe().f_back))


def _outwards(frame: FrameType | None) -> Iterable[tuple[str, int, str]]:
    while frame:
        code = frame.f_code
        if can_be_a_site(code.co_filename):  # a line number takes a search
            yield code.co_filename, frame.f_lineno or 0, code.co_name
        frame = frame.f_back
