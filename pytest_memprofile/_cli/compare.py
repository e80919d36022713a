"""`memprofile compare`: the verdict on a change, from two revisions."""

from __future__ import annotations

import argparse
from dataclasses import replace

from pytest_memprofile._cli.outputs import add_output_options, show
from pytest_memprofile._cli.revision_options import add_run_options, runner_of, say
from pytest_memprofile._reports.digest import Digest


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="judge a revision, or the work tree, against its base",
        usage="%(prog)s BASE [HEAD] [options] -- PYTEST-ARGS",
        description="Run the tests at both revisions, each in a copy of its own. Exits with 0 for "
        "no regression, 1 for one, and 2 if it could not compare.",
    )
    parser.add_argument("base", metavar="BASE", help="a git revision, such as origin/main")
    parser.add_argument("head", nargs="?", metavar="HEAD", help="by default, the work tree")
    add_run_options(parser)
    add_output_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pytest_memprofile._revisions.changed_files import changed_files
    from pytest_memprofile._revisions.lines_run import changed_lines
    from pytest_memprofile._revisions.pairs import judge_pair
    from pytest_memprofile._revisions.runner import failed_only_in

    runner = runner_of(args)
    repository = runner.repository
    base = repository.revision(args.base)
    with runner.locked():
        head = repository.revision(args.head) if args.head else repository.work_tree()
        if repository.has_diverged(base, head):
            say(
                f"note: {args.base} has commits that the head lacks, and undoing them counts as "
                f"the head's doing; for a branch's own changes, give `git merge-base`'s commit"
            )
        say(f"base: {base} {base.subject}")
        before = base, runner.measure(base, newest=head)
        say(f"head: {head} {head.subject}")
        files = list(changed_files(repository, base, head))
        watched = {file.path: file.lines for file in files if file.lines}
        measured = runner.measure(head, newest=head, since=before, watched=watched)
        after = head, measured
        if failed_only_in(before[1], after[1]):
            say(f"base, for the tests that failed only there: {base}")
            before = base, runner.measure(base, newest=head, since=after)
        report = judge_pair(runner, before, after)
    if not measured.problem:
        lines = changed_lines(files, measured.report, measured.used, measured.seen)
        report = replace(report, changed_lines=lines)
    if report.uncompared:
        say(f"pytest's output is in {runner.log_of(base)} and {runner.log_of(head)}")
    args.root_prefix = args.root_prefix or runner.root_prefix(report)
    show(report, args)
    digest = Digest(report)
    return 1 if digest.has_failures else 2 if digest.failed else 0
