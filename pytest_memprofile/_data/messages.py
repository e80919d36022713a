"""What a probe and the gate say to each other. Across processes, each is one line of JSON."""

from dataclasses import dataclass
from typing import Literal, Protocol

from pytest_memprofile._data.profile import PhaseName, Profile

PROBE_VARIABLE = "MEMPROFILE_PROBE"  # the gate's socket, and the probe's on-switch
TAG_VARIABLE = "MEMPROFILE_INSTANCE"  # set while the fixture starts a vLLM engine
LIMITS_VARIABLE = "MEMPROFILE_LIMITS"  # "1" while engines that start are to be taken to theirs
SNAPSHOTS_VARIABLE = "MEMPROFILE_SNAPSHOTS"  # the folder for the allocator's snapshots
PARENT_VARIABLE = "MEMPROFILE_PARENT"  # the id of the instance whose code started this process
THREADS_VARIABLE = "MEMPROFILE_THREADS"  # how many of torch's the test's baseline was recorded with

CHILD = "/child"  # between an instance's id and the pid of a process that it started

# peek        the figures so far
# after_test  the test has returned: see what outlived it
# take        the test's figures, after which the next test's begin
# discard     as take, but start-up is still to be judged
Command = Literal["peek", "after_test", "take", "discard", "pause", "resume"]


@dataclass(frozen=True)
class InstanceTag:
    """The fixture's name for an instance, and an id that all of its ranks share."""

    engine_id: str
    name: str


@dataclass(frozen=True)
class Reading:
    engine_id: str
    profile: Profile
    active: bool  # it did something during this test
    closed: bool
    starting: PhaseName | None = None
    own_process: bool = False  # the process exists only to run this instance
    is_answer: bool = False
    role: str | None = None  # of a process that has no worker, and measures only its requests


class Source(Protocol):
    def ask(self, command: Command) -> Reading: ...
