"""What a check is given, and what it answers."""

from dataclasses import dataclass
from enum import Enum, auto

from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.figures import Figures
from pytest_memprofile._data.places import Change, Line
from pytest_memprofile._data.policy import Policy, Tolerance
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.report import Status


class Why(Enum):
    """A check measured nothing."""

    TURNED_OFF = auto()
    UNFINISHED = auto()
    JUDGED_EARLIER = auto()
    NOT_YET_RECORDED = auto()
    NO_BASELINE = auto()
    OLDER_REPORT = auto()
    NOT_LOADED = auto()
    LOADER_SKIPPED = auto()
    NO_CACHING_ALLOCATOR = auto()
    NO_FRACTION = auto()
    NO_PROFILE_RUN = auto()
    NOT_SIZED = auto()
    NO_KV_CACHE = auto()
    KV_CACHE_NOT_MADE = auto()
    KV_CACHE_STATED = auto()
    NO_REQUEST = auto()
    TOO_FEW_REQUESTS = auto()
    NO_LAYERS = auto()
    COMPILED_LAYERS = auto()
    NO_WORKLOAD = auto()
    WORKLOAD_DUE = auto()
    WORKLOAD_LEFT_OUT = auto()
    JUDGED_WITH_RANK_0 = auto()
    HOST_NOT_COUNTED = auto()
    ALONE_ON_DEVICE = auto()
    ONE_DEVICE = auto()
    NOT_CLOSED = auto()
    NOT_PUT_TO_SLEEP = auto()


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
    grounds: object  # a dataclass of the check's own, or a `Why`
    measured: int | None = None
    allowed: int | None = None
    needs_baseline: bool = False
    baseline_missing: bool = False
    changes: tuple[Change, ...] = ()
    gained: int = 0
    fault: Fault | None = None  # of a failure that no baseline can mend
    hidden: tuple["Finding", ...] = ()  # the check's other failures, shown once this one is known
    line: Line | None = None  # at fault, where no change names one


def not_measured(why: Why) -> Finding:
    return Finding("not_measured", why)


def no_baseline(grounds: object, measured: int) -> Finding:
    return Finding("fail", grounds, measured, needs_baseline=True, baseline_missing=True)


UNFINISHED = not_measured(Why.UNFINISHED)
JUDGED_EARLIER = not_measured(Why.JUDGED_EARLIER)
NOT_YET_RECORDED = not_measured(Why.NOT_YET_RECORDED)
