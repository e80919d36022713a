"""The `memprofile` command. Each subcommand is a module with `add_parser` and `run`."""

import argparse
import importlib.metadata
import io
import os
import signal
import sys
from collections.abc import Sequence

from pytest_memprofile._cli import diff, doctor, estimate, merge, report, setup
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._printable import log_line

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
        for line in f"memprofile {args.command}: {error}".split("\n"):
            print(log_line(line), file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`; Python would flush again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """A subcommand with `passed_on` takes the words that it does not know."""
    args, unknown = _parser().parse_known_args(argv)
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
    for command in (setup, doctor, estimate, merge, diff, report):
        command.add_parser(subparsers)
    return parser
