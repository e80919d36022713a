"""`memprofile merge`: join the reports of shards, and record baselines from them."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from pytest_memprofile._baselines import BaselineStore, recordable
from pytest_memprofile._baselines.unrecorded import why_not_recorded
from pytest_memprofile._cli.inputs import read_all
from pytest_memprofile._cli.outputs import STDOUT, save
from pytest_memprofile._data.faults import parse_reason
from pytest_memprofile._data.report import Report, TestRecord
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._printable import log_line
from pytest_memprofile._reports.digest import plural
from pytest_memprofile._stored_files import within_memory
from pytest_memprofile._verdicts.known_faults import accepted


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "merge",
        help="join the reports of shards, and record baselines from them",
        description="Join JSON reports. Needs no device and no torch. With --update-baselines, "
        "exits with 1 if a failure kept any measured test from being recorded.",
    )
    parser.add_argument("reports", nargs="+", metavar="REPORT", help="a JSON report, or a folder")
    parser.add_argument(
        "-o",
        "--output",
        metavar="F",
        help="the joined report (default: stdout, or none with --update-baselines)",
    )
    parser.add_argument(
        "--update-baselines", action="store_true", help="record the figures, and print what changed"
    )
    parser.add_argument(
        "--baselines", metavar="DIR", type=Path, help="where to record them (default: baselines)"
    )
    parser.add_argument(
        "--prune", action="store_true", help="also remove the instances that a test no longer has"
    )
    parser.add_argument(
        "--accept",
        metavar="REASON",
        help="also store the reports' faults as known, for this reason",
    )
    parser.set_defaults(run=run)


@within_memory("working on the reports")
def run(args: argparse.Namespace) -> int:
    if args.baselines and not args.update_baselines:
        raise MemprofileError("--baselines only says where; add --update-baselines to record them")
    if args.prune and not args.update_baselines:
        raise MemprofileError("--prune is part of an update; add --update-baselines")
    if args.accept is not None and not args.update_baselines:
        raise MemprofileError("--accept is part of an update; add --update-baselines")
    if args.update_baselines and args.output == STDOUT:
        raise MemprofileError("--update-baselines prints to stdout; give --output a file")
    report = read_all(args.reports, output=args.output)
    if args.output or not args.update_baselines:
        save(report, "json", args.output or STDOUT)
    if not args.update_baselines:
        return 0
    if args.accept is not None:
        reason = parse_reason(args.accept)
        report = replace(report, tests=tuple(_accepting(each, reason) for each in report.tests))
    return _record(report, args.baselines or Path("baselines"), prune=args.prune)


def _accepting(record: TestRecord, reason: str) -> TestRecord:
    verdicts = tuple(accepted(verdict, reason) for verdict in record.verdicts)
    is_mended = record.body_passed and record.outcome == "failed" and verdicts != record.verdicts
    return replace(record, verdicts=verdicts, outcome="passed" if is_mended else record.outcome)


def _record(report: Report, folder: Path, *, prune: bool) -> int:
    measured = [
        record
        for record in report.tests
        if (record.instances or record.vanished) and record.outcome in ("passed", "failed", "error")
    ]
    if not measured:
        raise MemprofileError("these reports hold no measured test, so there is nothing to record")
    store = BaselineStore(folder)
    changes, stale = store.update(measured), store.stale(measured, {})
    if prune:
        store.prune(stale)
        changes += [f"removed {entry}" for entry in stale]
    refused = [record for record in measured if not recordable(record)]
    unrecorded = [r for r in report.tests if (r.instances or r.vanished) and not recordable(r)]
    lines = [
        *changes,
        *(f"kept, until you add --prune: {entry}" for entry in stale if not prune),
        *(f"not recorded {record.id}: {why_not_recorded(record)}" for record in unrecorded),
        *(f"the run had a problem: {problem}" for problem in report.problems),
        f"{plural(len(changes), 'baseline')} changed in {folder}",
    ]
    print("\n".join(map(log_line, lines)))
    return 1 if refused or report.problems else 0
