"""What all parts of a merge share."""

from typing import TypeVar

from pytest_memprofile._data.sizes import MiB

# The least that the gate allows a figure. A stored one may lag the truth by this much.
NOISE = 1 * MiB

T = TypeVar("T")


class Unknowable(Exception):
    """Only a run of the merged code can tell. The text says why, the same for either side."""


def pick(base: T, ours: T, theirs: T, subject: str) -> T:
    """For a value that does not add up."""
    if theirs in (base, ours):
        return ours
    if ours == base:
        return theirs
    if ours is None or theirs is None:
        raise Unknowable(f"one side removed {subject} and the other changed it")
    raise Unknowable(f"both sides changed {subject} differently")


def summed(base: int, ours: int, theirs: int) -> int:
    """Both changes, where equal ones are taken for the same."""
    return ours if ours == theirs else ours + theirs - base
