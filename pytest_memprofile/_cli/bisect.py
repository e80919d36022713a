"""`memprofile bisect`: the first commit at fault."""

from __future__ import annotations

import argparse

from pytest_memprofile._checks import CHECKS
from pytest_memprofile._cli.outputs import STDOUT, add_output_options, show
from pytest_memprofile._cli.revision_options import add_run_options, runner_of, say
from pytest_memprofile._printable import log_line


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "bisect",
        help="find the first commit that has a regression",
        usage="%(prog)s GOOD BAD [options] -- PYTEST-ARGS",
        description="Find the first commit that fails against GOOD as BAD does. Commits that "
        "cannot run are stepped over, and a search that was stopped resumes. Exits with 0 when "
        "it has found one commit, and otherwise with 2.",
    )
    parser.add_argument("good", metavar="GOOD", help="a revision from before the regression")
    parser.add_argument("bad", metavar="BAD", help="one that has it")
    parser.add_argument(
        "--check",
        action="append",
        default=[],
        choices=[*CHECKS, "baseline"],
        metavar="NAME",
        help="follow only this check's failures; may be repeated",
    )
    add_run_options(parser)
    add_output_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pytest_memprofile._revisions.bisection import bisect

    runner = runner_of(args)
    good, bad = map(runner.repository.revision, (args.good, args.bad))
    with runner.locked():
        culprit = bisect(runner, good, bad, args.check, say)
    args.root_prefix = args.root_prefix or runner.root_prefix(culprit.report)
    show(culprit.report, args)
    is_one = len(culprit.candidates) == 1
    lines = [
        "The first commit at fault is"
        if is_one
        else "Only the last of these could run, and one is the first at fault:",
        *(f"  {revision.commit} {revision.subject}" for revision in culprit.candidates),
    ]
    write = say if STDOUT in (args.json, args.html, args.markdown) else print
    write("\n".join(map(log_line, lines)))
    return 0 if is_one else 2
