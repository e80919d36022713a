"""What a check is given, and what it answers."""

from collections.abc import Iterable
from dataclasses import dataclass

from pytest_memprofile._data.figures import Figures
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


@dataclass(frozen=True)
class Finding:
    status: Status
    message: str
    measured: int | None = None
    allowed: int | None = None
    needs_baseline: bool = False
    baseline_missing: bool = False


def message(headline: str, evidence: Evidence = ()) -> str:
    return "\n".join([headline, *(f"  {label:<9} {text}" for label, text in evidence)])


def not_measured(reason: str) -> Finding:
    return Finding("not_measured", reason)


def no_baseline(headline: str, measured: int, evidence: Evidence = ()) -> Finding:
    text = message(f"{headline}, with no baseline to hold it to", evidence)
    return Finding("fail", text, measured, needs_baseline=True, baseline_missing=True)


JUDGED_EARLIER = not_measured("start-up was judged with the first test that used this engine")
