"""`memprofile setup`: an environment in which vllm-ascend runs with no card."""

from __future__ import annotations

import argparse
from pathlib import Path

from pytest_memprofile._cli.revision_options import add_environment_options, choices_of, say
from pytest_memprofile._errors import MemprofileError


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "setup",
        help="make an environment in which vllm-ascend runs with no card",
        description="Install what a checkout of vllm-ascend pins, or else its newest release, "
        "and this plugin. Nothing is built from the checkout, and nothing in it is changed.",
    )
    parser.add_argument(
        "checkout", nargs="?", metavar="CHECKOUT", type=Path, help="a clone or a source release"
    )
    parser.add_argument(
        "--venv", required=True, metavar="DIR", type=Path, help="the environment to make or update"
    )
    parser.add_argument("--release", metavar="V", help="this release, in place of the newest")
    add_environment_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pytest_memprofile._revisions.environments import set_up

    if args.checkout and args.release:
        raise MemprofileError("a checkout has pins of its own; leave out either it or --release")
    if not args.checkout and (args.vllm or args.extension):
        raise MemprofileError("--vllm and --extension go with a checkout; name one")
    set_up(args.venv.absolute(), args.checkout, args.release, choices_of(args), say)
    say(f"ready: {args.venv / 'bin/pytest'} --memprofile --memprofile-device virtual:910b3")
    return 0
