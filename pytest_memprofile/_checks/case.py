"""What a check is given, and what it answers."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.figures import Figures
from pytest_memprofile._data.places import Change
from pytest_memprofile._data.policy import Policy, Tolerance
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.report import Status

Evidence = Iterable[tuple[str, str]]  # a label and its text, for each line under the headline


@dataclass(frozen=True)
class Case:
    profile: Profile
    figures: Figures
    baseline: Figures | None
    policy: Policy
    tolerance: Tolerance  # of the check being run

    @property
    def by_place(self) -> bool:
        """Whether the run and its baseline both have places to compare."""
        return bool(self.baseline and None not in (self.baseline.places, self.figures.places))

    def is_not_yet_recorded(self, figure: str) -> bool:
        return self.baseline is not None and figure in self.baseline.not_yet_recorded


@dataclass(frozen=True)
class Finding:
    status: Status
    message: str
    measured: int | None = None
    allowed: int | None = None
    needs_baseline: bool = False
    baseline_missing: bool = False
    changes: tuple[Change, ...] = ()
    gained: int = 0
    fault: Fault | None = None  # of a failure that no baseline can mend
    hidden: tuple["Finding", ...] = ()  # the check's other failures, shown once this one is known

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def evidence(self) -> str:
        return self.message.removeprefix(self.headline)


def message(headline: str, evidence: Evidence = ()) -> str:
    return "\n".join([headline, *(f"  {label:<9} {text}" for label, text in evidence)])


def not_measured(reason: str) -> Finding:
    return Finding("not_measured", reason)


def only_a_warning(finding: Finding, why: str) -> Finding:
    return replace(finding, status="warn", message=message(finding.message, [("note", why)]))


def no_baseline(headline: str, measured: int, evidence: Evidence = ()) -> Finding:
    text = message(f"{headline}, with no baseline to hold it to", evidence)
    return Finding("fail", text, measured, needs_baseline=True, baseline_missing=True)


UNFINISHED = not_measured("start-up did not finish")
JUDGED_EARLIER = not_measured("start-up was judged with the first test that used this engine")
NOT_YET_RECORDED = not_measured("its baseline is older than this check; an update records it")
