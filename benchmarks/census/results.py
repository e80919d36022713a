"""What became of one test function, and the table of them all."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from pytest_memprofile._data.report import Report, TestRecord
from pytest_memprofile._data.steps import EVERY_LIMIT, THE_REST

Status = Literal["gated", "skipped", "failed"]


@dataclass(frozen=True)
class Result:
    status: Status
    cause: str
    seconds: float
    not_exercised: tuple[str, ...] = ()  # why an engine was not taken to its limits


def classify(report: Report | None, junit: str | None, seconds: float) -> Result:
    """Gated: an engine sized its KV cache and was measured, and the test passed or was recorded."""
    if junit is None:
        return Result("failed", "pytest ended or hung before it wrote a result", seconds)
    cases = ElementTree.fromstring(junit)
    tests = report.tests if report else ()
    if alarms := sorted({v.check for test in tests for v in test.verdicts if v.fails}):
        refused = (v.headline for test in tests for v in test.verdicts if v.status == "error")
        return Result("failed", next(refused, f"the gate failed {', '.join(alarms)}"), seconds)
    for tag, status in (("failure", "failed"), ("error", "failed"), ("skipped", "skipped")):
        if (found := cases.find(f".//{tag}")) is not None:
            return Result(status, _cause(found), seconds)
    if any(p.kv_cache_bytes is not None for test in tests for p in test.instances):
        return Result("gated", "", seconds, tuple(not_exercised(tests)))
    return Result("skipped", "no engine of the test sized a KV cache", seconds)


def not_exercised(tests: Iterable[TestRecord]) -> list[str]:
    """A test passes without the workload, so a count of passes alone would hide its faults."""
    reasons = set()
    for profile in (p for test in tests for p in test.instances if p.engine == "vllm"):
        workload = profile.workload
        if workload is None or workload.state == "due":
            reasons.add("the workload did not run")
            continue
        reasons |= {
            f"{each.name}: {each.raised}"
            for each in workload.scenarios
            if each.raised and not each.out_of_memory
        }
        reasons |= {
            workload.left_out[key] for key in (EVERY_LIMIT, THE_REST) if key in workload.left_out
        }
    return sorted(reason[:140] for reason in reasons)


def _cause(element: ElementTree.Element) -> str:
    last_errors = re.findall(r"(?m)^E +(\w[\w.]*(?:Error|Exception).*)", element.text or "")
    text = last_errors[-1] if last_errors else element.get("message", "").partition("\n")[0]
    return re.sub(r"\b(0x[\da-f]+|\d{4,})\b", "N", text)[:140]


def summary(results: Sequence[Result], listed: int) -> Iterator[str]:
    counts = Counter(result.status for result in results)
    yield (
        f"Of {listed} test functions: {counts['gated']} gated, {counts['skipped']} skipped, "
        f"{counts['failed']} failed, {listed - len(results)} not run."
    )
    if times := [result.seconds for result in results if result.status == "gated"]:
        yield f"The median gated test took {statistics.median(times):.0f} s, after imports."
    causes = Counter((r.status, r.cause) for r in results if r.status != "gated")
    causes.update(("partly", why) for r in results for why in r.not_exercised)
    for (status, cause), count in causes.most_common():
        yield f"{count:>4} {status:<8}{cause}"
