"""The options that `setup`, `compare`, `bisect` and `history` share."""

from __future__ import annotations

import argparse
import shutil
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._printable import log_line

if TYPE_CHECKING:
    from pytest_memprofile._revisions.environments import Choices
    from pytest_memprofile._revisions.runner import Runner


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


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python",
        metavar="PY",
        help="run every revision in this interpreter (default: for vllm-ascend, an environment "
        "made from each revision's pins; otherwise, this command's own)",
    )
    parser.add_argument(
        "--all-tests", action="store_true", help="also run the tests that a change cannot reach"
    )
    parser.add_argument(
        "--timeout", type=positive, metavar="SECONDS", help="give up on a revision after this long"
    )
    add_environment_options(parser)
    parser.set_defaults(pytest_arguments=[])


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def runner_of(args: argparse.Namespace) -> Runner:
    from pytest_memprofile._revisions.git import Repository
    from pytest_memprofile._revisions.invocation import Options
    from pytest_memprofile._revisions.runner import Runner

    python = None
    if args.python:
        if not (found := shutil.which(args.python) or shutil.which(f"{args.python}/bin/python")):
            raise MemprofileError(f"--python {args.python} is not a program; name an interpreter")
        python = Path(found).absolute()  # not resolved, or it would leave its environment
    options = Options(args.pytest_arguments, choices_of(args), python, args.all_tests, args.timeout)
    # A CI job is cancelled with this, and pytest must not be left running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return Runner(Repository(Path.cwd()), options, say)


def choices_of(args: argparse.Namespace) -> Choices:
    from pytest_memprofile._revisions.environments import Choices

    vllm, extension = (path and path.resolve() for path in (args.vllm, args.extension))
    return Choices(tuple(args.packages), vllm, extension)


def say(text: str) -> None:
    """Progress goes to stderr, since a report may go to stdout."""
    for line in text.split("\n"):
        print(log_line(line), file=sys.stderr, flush=True)
