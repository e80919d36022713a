"""Where memory was allocated, and how the bytes of a place changed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# A place's name reads "pkg/file.py: Class.method: target = callee". It has no line number.
PART_SEPARATOR = ": "
VIA = " via "  # between a caller's name and that of the helper that allocated for it
HELD_BY = " held by "  # between a place and a holder, in the name of what outlives its owner

# Bytes that have no line.
OTHER = "other"
ADOPTED = "what the module held when the watch began"
OUTSIDE_TORCH = "memory outside torch"
IDLE = "idle memory that the allocator has reserved"
GRAPHS = "captured graphs"

Sizes = dict[str, int]  # bytes, by the name of a place
# The two "now" kinds are unchanged lines, which come and go when the peak moves to another moment.
Kind = Literal[
    "new", "grown", "alive for longer", "now at peak", "now off peak", "shrunk", "gone", "net"
]
_SHOWN, _SHOWN_OPPOSED = 6, 3


@dataclass(frozen=True)
class Line:
    path: str
    number: int
    function: str
    repository_path: str | None = None  # from the root of the repository that the tests ran in

    def __str__(self) -> str:
        return f"{self.path}:{self.number} in {self.function}"


@dataclass(frozen=True)
class Place:
    """A statement that allocates, as this run found it."""

    name: str
    line: Line
    caller: Line | None = None  # where the statement is all of a helper
    tensor: str | None = None  # these two are known only of memory that stays
    holder: str | None = None


@dataclass(frozen=True)
class Change:
    """One place's part in the difference between a figure and its baseline."""

    name: str
    kind: Kind
    change_bytes: int
    line: Line | None = None  # the one to look at
    detail: str | None = None


def beyond_the_largest(changes: Sequence[Change]) -> list[Change]:
    """Those that a message only counts. It names more of the kind that moved the figure."""
    has_fallen = sum(change.change_bytes for change in changes) < 0
    places = [change for change in changes if change.kind != "net"]
    along = [change for change in places if (change.change_bytes < 0) == has_fallen]
    opposed = [change for change in places if (change.change_bytes < 0) != has_fallen]
    return along[_SHOWN:] + opposed[_SHOWN_OPPOSED:]
