"""What pytest and the command that runs it at a revision tell each other."""

from dataclasses import dataclass

from pytest_memprofile._data.report import Outcome

UNKNOWN_FILE = "*"  # among a test's files, if some may have been missed


@dataclass(frozen=True)
class Plan:
    root: str  # of the revision's copy
    trace: str  # the file to which a line is added for each event
    leave_out: tuple[str, ...] = ()


@dataclass(frozen=True)
class Event:
    """The end of a test or of a module that was not collected. No outcome: it was left out."""

    test: str
    outcome: Outcome | None = None
    reason: str | None = None
    files: tuple[str, ...] = ()  # that its processes had imported, or that were opened
    installed: tuple[str, ...] = ()  # the packages that they had from site-packages
    pid: int = 0  # pytest's
