"""Verdicts, and the record of a run that every report is drawn from."""

from dataclasses import dataclass, field
from typing import Literal

from pytest_memprofile._data.figures import Figures
from pytest_memprofile._data.places import Change
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Profile, instance_key

REPORT_FORMAT = 2

Status = Literal["pass", "fail", "warn", "not_measured", "error"]
Outcome = Literal["passed", "failed", "skipped", "xfailed", "xpassed", "error"]

WORST_FIRST: tuple[Status, ...] = ("error", "fail", "warn", "pass", "not_measured")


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
    gained_bytes: int = 0  # by how much a figure fell, where that is beyond its tolerance
    caused_by: str | None = None  # the check whose failure explains this one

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


@dataclass(frozen=True, kw_only=True)
class Report:
    format: int = REPORT_FORMAT
    report_only: bool = False
    problems: tuple[str, ...] = ()  # of the run as a whole, such as a crashed worker
    tests: tuple[TestRecord, ...] = ()
