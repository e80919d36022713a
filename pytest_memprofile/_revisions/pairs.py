"""The verdict on one measured revision against another."""

from dataclasses import replace

from pytest_memprofile._data.report import Code, Report, Uncompared
from pytest_memprofile._revisions.comparison import compare
from pytest_memprofile._revisions.runner import Measured, Runner


def judge_pair(runner: Runner, base: Measured, head: Measured) -> Report:
    repository, sides = runner.repository, {"base": base, "head": head}
    code = [
        Code(side, str(repository.root), r.commit, r.modified) for side, (r, _) in sides.items()
    ]
    stopped = [
        Uncompared("", f"the {side}, {revision}, could not run: {run.problem}")
        for side, (revision, run) in sides.items()
        if run.problem
    ]
    if stopped:
        return Report(code=tuple(code), uncompared=tuple(stopped))
    old_files = repository.changes(base[0], head[0]).old_names
    report = compare(base[1].report, head[1].report, same_tests=True, old_files=old_files)
    packages = (Code(each.name, each.path) for _, run in (base, head) for each in run.report.code)
    return replace(report, code=(*code, *dict.fromkeys(packages)))
