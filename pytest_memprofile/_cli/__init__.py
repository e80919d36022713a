"""The `memprofile` command. Each subcommand is a module with `add_parser` and `run`."""

import argparse
import errno
import importlib.metadata
import io
import os
import signal
import sys
from collections.abc import Sequence

from pytest_memprofile._cli import (
    bisect,
    compare,
    diff,
    doctor,
    estimate,
    history,
    merge,
    merge_driver,
    report,
    setup,
)
from pytest_memprofile._cli.revision_options import say
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._revisions.programs import FULL_DISK

_BAD_INPUT = 2  # as for a usage error; 1 is a result


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    args = _parse(argv)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except MemprofileError as error:
        say(f"memprofile {args.command}: {error}")
        return _BAD_INPUT
    except KeyboardInterrupt:
        resumes = "; what was finished is kept, so the same command resumes"
        say(f"memprofile {args.command}: interrupted{resumes * ('pytest_arguments' in args)}")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`; Python would flush again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:  # a traceback's status would be 1, which is a result
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        say(f"memprofile {args.command}: {FULL_DISK if full else error}")
        return _BAD_INPUT
    return status


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """A subcommand with `passed_on` takes the words that it does not know."""
    words = list(sys.argv[1:] if argv is None else argv)
    if "--" in words and words[0] in ("compare", "bisect", "history"):
        args = _parser().parse_args(words[: words.index("--")])
        args.pytest_arguments = words[words.index("--") + 1 :]
        return args
    args, unknown = _parser().parse_known_args(argv)
    if unknown and "pytest_arguments" in args:
        _parser().error(f"unrecognized: {' '.join(unknown)}; pytest's arguments go after `--`")
    if "passed_on" not in args:
        return _parser().parse_args(argv)
    args.passed_on = unknown
    return args


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="memprofile", description="Tools around the pytest-memprofile gate."
    )
    version = importlib.metadata.version("pytest-memprofile")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command in (
        compare,
        bisect,
        history,
        setup,
        doctor,
        estimate,
        merge,
        merge_driver,
        diff,
        report,
    ):
        command.add_parser(subparsers)
    return parser
