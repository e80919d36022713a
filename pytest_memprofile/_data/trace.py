"""What pytest and the command that runs it at a revision tell each other."""

from dataclasses import dataclass

from pytest_memprofile._data.report import Outcome


@dataclass(frozen=True)
class Plan:
    trace: str  # the file to which a line is added for each event
    leave_out: tuple[str, ...] = ()


@dataclass(frozen=True)
class Event:
    """The end of a test or of a module that was not collected. No outcome: it was left out."""

    test: str
    outcome: Outcome | None = None
    reason: str | None = None
    files: tuple[str, ...] = ()  # that its processes had loaded
