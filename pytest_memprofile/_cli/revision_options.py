"""The options that `setup`, `compare`, `bisect` and `history` share."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_memprofile._printable import log_line

if TYPE_CHECKING:
    from pytest_memprofile._revisions.environments import Choices


def add_environment_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the environment of a vllm-ascend checkout")
    group.add_argument(
        "--with",
        dest="packages",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="also install this; may be repeated",
    )
    group.add_argument(
        "--vllm", metavar="CLONE", type=Path, help="take the pinned commit from this clone of vLLM"
    )
    group.add_argument(
        "--extension", metavar="DIR", type=Path, help="use the compiled extension in this folder"
    )


def choices_of(args: argparse.Namespace) -> Choices:
    from pytest_memprofile._revisions.environments import Choices

    vllm, extension = (path and path.resolve() for path in (args.vllm, args.extension))
    return Choices(tuple(args.packages), vllm, extension)


def say(text: str) -> None:
    """Progress goes to stderr, since a report may go to stdout."""
    for line in text.split("\n"):
        print(log_line(line), file=sys.stderr, flush=True)
