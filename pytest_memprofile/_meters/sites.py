"""Names the line of Python that is making an allocation."""

import functools
import os
import sys
from pathlib import Path
from types import FrameType

import torch

_OURS = f"{Path(__file__).parent.parent}{os.sep}"
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"


def is_plumbing(filename: str) -> bool:
    """Whether code in this file allocates only on its caller's behalf."""
    return filename.startswith((_OURS, _TORCH, "<frozen")) or filename.endswith("contextlib.py")


def describe_line(filename: str, line: int, function: str) -> str:
    return f"{_short_path(filename)}:{line} in {function}"


@functools.lru_cache(maxsize=1024)
def _short_path(filename: str) -> str:
    _, installed, inside = filename.rpartition(f"-packages{os.sep}")
    return inside if installed else filename.removeprefix(f"{Path.cwd()}{os.sep}")


class SiteTable:
    """Numbers sites, so that native code can tag a block with one. 0 is no site."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, int, str], int] = {}
        self._sites: list[str | None] = [None]

    def site(self, number: int) -> str | None:
        return self._sites[number]

    def number_of_caller(self) -> int:
        frame: FrameType | None = sys._getframe().f_back
        while frame and (
            is_plumbing(frame.f_code.co_filename) or frame.f_code.co_name == "__torch_function__"
        ):
            frame = frame.f_back
        if frame is None:
            return 0
        key = (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        if key not in self._numbers:
            self._sites.append(describe_line(*key))
            self._numbers[key] = len(self._sites) - 1
        return self._numbers[key]


# An allocation between two compiled graphs would otherwise have torch.compile trace this method.
_frames = torch._C._dynamo.eval_frame
_SKIP = _frames._FrameAction.SKIP
_frames.set_code_exec_strategy(
    SiteTable.number_of_caller.__code__, _frames._FrameExecStrategy(_SKIP, _SKIP)
)
