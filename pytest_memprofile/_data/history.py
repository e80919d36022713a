"""Every figure over a range of commits."""

from dataclasses import dataclass, field

from pytest_memprofile._data.places import Change


@dataclass(frozen=True)
class Point:
    commit: str
    subject: str
    commits: int = 1  # how many it stands for: itself, and those since the last that was measured
    problems: tuple[str, ...] = ()  # what could not be run or compared
    alarms: tuple[str, ...] = ()  # what `compare` fails, against the last that was measured
    measured: bool = True


@dataclass(frozen=True)
class Step:
    position: int  # among the points
    change: int
    largest: Change | None = None  # the place that moved most


@dataclass(frozen=True)
class Series:
    test: str
    instance: str
    device: str
    figure: str
    values: dict[int, int] = field(default_factory=dict)  # by position
    steps: list[Step] = field(default_factory=list)

    @property
    def counts_tokens(self) -> bool:
        return self.figure.endswith("tokens")


@dataclass(frozen=True)
class History:
    points: list[Point] = field(default_factory=list)
    series: list[Series] = field(default_factory=list)
