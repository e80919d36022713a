"""`memprofile diff`: gate one run against another, with no stored baseline."""

from __future__ import annotations

import argparse
from dataclasses import replace

from pytest_memprofile._cli.across_devices import error_table
from pytest_memprofile._cli.inputs import read_all
from pytest_memprofile._cli.outputs import add_output_options, show
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._reports.digest import Digest
from pytest_memprofile._revisions.comparison import compare
from pytest_memprofile._stored_files import within_memory


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "diff",
        help="judge one run's report against another's figures",
        description="Judge HEAD again, with BASE's figures as its baselines. Exits with 1 if a "
        "check fails, if a measured test failed in HEAD, or if nothing could be compared.",
    )
    parser.add_argument("base", metavar="BASE", help="the JSON report to compare with, or a folder")
    parser.add_argument("head", metavar="HEAD", help="the JSON report to judge, or a folder")
    parser.add_argument(
        "--across-devices",
        action="store_true",
        help="BASE ran on a virtual device and HEAD on hardware: print how far apart they are",
    )
    add_output_options(parser)
    parser.set_defaults(run=run)


@within_memory("working on the reports")
def run(args: argparse.Namespace) -> int:
    if args.across_devices:
        if args.json or args.html or args.markdown:
            raise MemprofileError("--across-devices writes no report; redirect what it prints")
        print(*error_table(read_all([args.base]), read_all([args.head])), sep="\n")
        return 0
    base, head = read_all([args.base]), read_all([args.head], output=args.json)
    code = [
        replace(each, name=f"{each.name} of the {side}")
        for side, report in (("base", base), ("head", head))
        for each in report.code
    ]
    result = replace(compare(base, head, same_tests=False), code=tuple(code))
    show(result, args)
    return 1 if Digest(result).failed else 0
