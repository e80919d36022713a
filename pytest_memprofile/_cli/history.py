"""`memprofile history`: every figure over a range of commits."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from msgspec import to_builtins

from pytest_memprofile._cli.outputs import STDOUT
from pytest_memprofile._cli.revision_options import add_run_options, positive, runner_of, say
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._printable import log_line
from pytest_memprofile._reports.history import history_lines
from pytest_memprofile._reports.html.history import render_history
from pytest_memprofile._stored_files import encode, write_atomically


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "history",
        help="follow every figure over a range of commits",
        usage="%(prog)s A..B [options] -- PYTEST-ARGS",
        description="Measure A and each commit up to B, and list where each figure moved. A run "
        "that was stopped resumes. Exits with 0, or with 2 if no commit could be measured.",
    )
    parser.add_argument("range", metavar="A..B", help="git revisions; B is HEAD if left out")
    parser.add_argument(
        "--touching",
        action="append",
        default=[],
        metavar="PATH",
        help="only the commits that change this path; may be repeated",
    )
    parser.add_argument(
        "--sample", type=positive, metavar="N", help="only this many commits, spread evenly"
    )
    parser.add_argument("--html", metavar="F", help="write a chart of each figure")
    parser.add_argument("--json", metavar="F", help="write the figures and their steps")
    add_run_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pytest_memprofile._revisions.history import evenly, measure_range

    start, dots, end = args.range.partition("..")
    if not (start and dots) or end.startswith("."):
        raise MemprofileError(f"{args.range!r} is not a range; write it like v0.23.0..main")
    if args.html == args.json == STDOUT:
        raise MemprofileError("only one output can go to stdout; give the other a file")
    runner = runner_of(args)
    repository = runner.repository
    first, last = repository.revision(start), repository.revision(end or "HEAD")
    paths = [str(Path(path).resolve()) for path in args.touching]
    later = evenly(repository.line_between(first, last, paths), args.sample)
    if not later and paths and repository.line_between(first, last):
        raise MemprofileError(f"no commit of {args.range} changes {' or '.join(args.touching)}")
    if not later:
        raise MemprofileError(f"{args.range} holds no commit; name the older one first")
    with runner.locked():
        history = measure_range(runner, [first, *later], say)
    texts = {"html": render_history(history), "json": json.dumps(to_builtins(history), indent=1)}
    if STDOUT not in (args.html, args.json):
        print(*map(log_line, history_lines(history)), sep="\n")
    for kind, text in texts.items():
        if (target := getattr(args, kind)) == STDOUT:
            sys.stdout.buffer.write(encode(text))
        elif target:
            write_atomically({Path(target): encode(text)})
            say(f"wrote {target}")
    return 0 if history.series else 2
