"""A failure that no baseline can mend, in a form that a later run can be held to."""

import os
from dataclasses import dataclass, field

from pytest_memprofile._data.places import Sizes
from pytest_memprofile._errors import MemprofileError

AT_LIMITS = "at its limits"  # begins the subject of a leak that the gate's own requests show


@dataclass(frozen=True, kw_only=True)
class Fault:
    check: str
    subject: str = ""  # tells one check's faults apart, as the stack does for `layer_growth`
    size_bytes: int
    places: Sizes = field(default_factory=dict)
    reason: str = ""  # why it is lived with
    tolerance_bytes: int = field(default=0, compare=False)  # this run's; a baseline stores none

    @property
    def identity(self) -> tuple[str, str]:
        return self.check, self.subject

    @property
    def is_of_one_test(self) -> bool:
        """And not of the instance, whichever of its tests that is judged with."""
        return self.check in ("request_leak", "sleep") and not self.subject.startswith(AT_LIMITS)

    @property
    def name(self) -> str:
        return f"{self.check}: {self.subject}" if self.subject else self.check


def parse_reason(text: str) -> str:
    if not (reason := " ".join(text.split())):
        raise MemprofileError("say why the faults are accepted, such as by a link to their issue")
    if os.path.lexists(reason.partition("::")[0]):  # or every test's faults would be accepted
        raise MemprofileError(f"{reason!r} is a path, where the reason goes; give the reason first")
    return reason
