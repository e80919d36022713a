"""`memprofile report`: show saved reports."""

from __future__ import annotations

import argparse

from pytest_memprofile._cli.inputs import read_all
from pytest_memprofile._cli.outputs import add_output_options, show
from pytest_memprofile._stored_files import within_memory


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "report",
        help="show saved reports as text, Markdown, HTML or annotations",
        description="Show saved reports as one. Exits with 0 whatever their verdicts.",
    )
    parser.add_argument("reports", nargs="+", metavar="REPORT", help="a JSON report, or a folder")
    add_output_options(parser)
    parser.set_defaults(run=run)


@within_memory("working on the reports")
def run(args: argparse.Namespace) -> int:
    show(read_all(args.reports, output=args.json), args)
    return 0
