"""The options that choose how a report is shown, for `report` and `diff`."""

import argparse
import os
import shutil
import sys
from typing import get_args

from pytest_memprofile._data.report import Report
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._printable import log_line
from pytest_memprofile._reports import ReportKind, render, write_report
from pytest_memprofile._reports.annotations import annotations
from pytest_memprofile._reports.terminal import summary_lines
from pytest_memprofile._stored_files import encode

STDOUT = "-"
_ANSI = {"bold": 1, "light": 2, "red": 31, "green": 32, "yellow": 33}


def add_output_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output", f"F is a file, a folder/, or {STDOUT} for stdout.")
    group.add_argument("--json", metavar="F", help="write the whole record")
    group.add_argument("--html", metavar="F", help="write one self-contained page")
    group.add_argument("--markdown", metavar="F", help="write a job summary or a comment")
    group.add_argument("--annotations", action="store_true", help="print GitHub annotations")
    group.add_argument(
        "--root-prefix",
        metavar="DIR",
        default="",
        help="pytest's root as a path from the repository's, for annotations",
    )
    loudness = group.add_mutually_exclusive_group()
    loudness.add_argument("-v", "--verbose", action="store_true", help="print a longer summary")
    loudness.add_argument("-q", "--quiet", action="store_true", help="print no summary")


def show(report: Report, args: argparse.Namespace) -> None:
    targets = {kind: getattr(args, kind) for kind in get_args(ReportKind)}
    piped = list(targets.values()).count(STDOUT)
    if piped and piped + args.annotations > 1:
        raise MemprofileError("only one output can go to stdout; give the others a file")
    if not piped and not args.quiet:
        _print_summary(report, verbose=args.verbose)
    for kind, target in targets.items():
        if target is not None:
            save(report, kind, target, quiet=args.quiet)
    if args.annotations:
        for command in annotations(report, args.root_prefix):
            print(command)


def save(report: Report, kind: ReportKind, target: str, *, quiet: bool = False) -> None:
    if target == STDOUT:
        sys.stdout.flush()
        sys.stdout.buffer.write(encode(render(report, kind)))  # UTF-8 in any locale
        return
    path = write_report(report, kind, target)
    if not quiet:
        print(log_line(f"wrote {path}"), file=sys.stderr)


def _print_summary(report: Report, *, verbose: bool) -> None:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    width = shutil.get_terminal_size((120, 24)).columns
    for text, markup in summary_lines(report, width=width, verbose=verbose, evidence=True):
        codes = ";".join(str(_ANSI[name]) for name in markup) if coloured else ""
        print(f"\x1b[{codes}m{text}\x1b[0m" if codes else text)
