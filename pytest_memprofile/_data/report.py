"""Verdicts, and the record of a run that every report is drawn from."""

from dataclasses import dataclass, field
from typing import Literal

from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.figures import Figures
from pytest_memprofile._data.places import Change, Line, Sizes
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Profile, instance_key

REPORT_FORMAT = 3

# The reasons for some kinds of result begin with these.
NOT_SIMULATED = "memprofile cannot simulate this test"
MISSING_OPERATOR = "the installed compiled extension of vllm-ascend"
NO_SUCH_TEST = "there is no such test"

SKIP = "skip"  # the check of a skip or an xfail itself, which neither excuses

Status = Literal["pass", "fail", "warn", "known", "not_measured", "error"]
Outcome = Literal["passed", "failed", "skipped", "xfailed", "xpassed", "error"]

WORST_FIRST: tuple[Status, ...] = ("error", "fail", "warn", "known", "pass", "not_measured")


@dataclass(frozen=True, kw_only=True)
class Verdict:
    check: str
    instance: str
    rank: int = 0
    status: Status
    message: str  # a headline, then indented lines of evidence
    measured_bytes: int | None = None
    allowed_bytes: int | None = None
    needs_baseline: bool = False  # recording a new baseline would fix it, or lock in its gain
    changes: tuple[Change, ...] = ()  # against the baseline, largest first
    line: Line | None = None  # at fault, where no change names one
    gained_bytes: int = 0  # by how much a figure fell, where that is beyond its tolerance
    caused_by: str | None = None  # the check whose failure explains this one
    faults: tuple[Fault, ...] = ()  # what accepting it stores; with `pass`, those that are gone
    # Of `teardown`, since a shared instance has closed in no test's profile.
    left: Sizes | None = None
    shared: str | None = None  # as in its entries' context

    @property
    def fails(self) -> bool:
        return self.status in ("fail", "error")

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def instance_key(self) -> str:
        return instance_key(self.instance, self.rank)


@dataclass(frozen=True, kw_only=True)
class TestRecord:
    __test__ = False  # not for pytest to collect

    id: str
    outcome: Outcome
    path: str = ""  # relative to pytest's root
    line: int | None = None  # counted from 1
    body_passed: bool = True  # the test's own code passed, whatever the gate then said
    instances: tuple[Profile, ...] = ()
    verdicts: tuple[Verdict, ...] = ()
    baselines: dict[str, Figures] = field(default_factory=dict)  # as compared, by Profile.key
    policy: Policy = field(default_factory=Policy)
    vanished: tuple[tuple[str, str], ...] = ()  # baselines that no instance answered: device, key
    reason: str | None = None  # why it failed by itself or was skipped, where that is known
    stopped_by: str | None = None  # its own failure, which --memprofile-memory-only did not count
    former_id: str | None = None  # in a comparison, its id in the base, if that was another


def late_verdicts(record: TestRecord) -> list[Verdict]:
    """On the teardown of instances that outlived the test's body, as shared ones do."""
    closed = {profile.key for profile in record.instances if profile.teardown}
    return [v for v in record.verdicts if v.check == "teardown" and v.instance_key not in closed]


@dataclass(frozen=True)
class Code:
    """Code that ran: the tests, a package, or a comparison's base or head."""

    name: str
    path: str
    commit: str | None = None
    modified: bool = False  # it has uncommitted changes


@dataclass(frozen=True)
class Uncompared:
    test: str  # empty for the whole run
    reason: str
    blocks: bool = True  # unless the base could not run it either


# With the first two the lines did not run. With the others it is not known.
LineGapCause = Literal[
    "not_run", "not_imported", "kernel", "compiled", "not_watched", "not_parsed", "not_python"
]


@dataclass(frozen=True)
class LineGap:
    """A file's changed lines that no gated test was seen to run, for one cause."""

    path: str  # from the repository's root
    cause: LineGapCause
    count: int = 0  # none if the file's statements cannot be told
    ranges: tuple[tuple[int, int], ...] = ()  # first and last line


@dataclass(frozen=True)
class ChangedLines:
    total: int  # on which an added or changed statement begins
    gaps: tuple[LineGap, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Report:
    format: int = REPORT_FORMAT
    report_only: bool = False
    problems: tuple[str, ...] = ()  # of the run as a whole, such as a crashed worker
    tests: tuple[TestRecord, ...] = ()
    code: tuple[Code, ...] = ()
    uncompared: tuple[Uncompared, ...] = ()
    # Of a comparison.
    left_out: tuple[str, ...] = ()  # tests that the change cannot reach
    changed_lines: ChangedLines | None = None
    notes: tuple[str, ...] = ()
