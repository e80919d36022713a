"""What the probe asks of a device. All that is vendor-specific stays behind these two classes."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from pytest_memprofile._data.profile import Device

if TYPE_CHECKING:  # it imports torch
    from pytest_memprofile._meters.sites import Site


@dataclass(frozen=True)
class Usage:
    """An account's bytes on its own device, now."""

    allocated: int  # as the allocator rounds them
    requested: int  # without blocks that have been freed and only wait for another stream
    reserved: int | None  # None without a caching allocator
    outside_torch: int  # the driver's context, communication buffers and the like
    # Memory unmapped behind torch's back first comes off `outside_torch`. This is the rest.
    unmapped: int = 0
    # The part of `reserved` in private pools, which graphs and sleep mode use, and of that the
    # part that is not allocated. The allocator does not say what a pool is for.
    in_pools: int = 0
    idle_in_pools: int = 0

    @property
    def on_device(self) -> int:
        """All that it takes from the device's free memory, its idle cache included."""
        in_torch = self.allocated if self.reserved is None else self.reserved
        return max(in_torch + self.outside_torch - self.unmapped, 0)


@dataclass(frozen=True)
class Block:
    """One allocation."""

    address: int
    size: int
    device_index: int
    serial: int  # larger than what `Account.serial` returned before it was allocated
    line: str | None = None  # that made it, if it was traced: "models/qwen.py:120 in forward"
    asleep: bool = False
    site: "Site | None" = field(default=None, compare=False)  # the frames behind `line`


class Refused(NamedTuple):
    size: int
    free: int
    line: str | None


class Account(Protocol):
    """The bytes of one owner. A byte stays its allocator's, whoever is running when it is freed."""

    @property
    def device(self) -> Device:
        """Its own device: the one that was current at the last `bind`."""

    def bind(self, *, owns_process: bool | None = None) -> None:
        """Make the current device its own. Only this call may initialise a device.

        An instance that owns its process has the driver's context, whenever that was made, and
        what grows outside torch between its turns. For any other, what a process makes only once
        is nobody's, so that its figures do not depend on the tests before it. By default it owns
        the process if its own code started the runtime.
        """

    def enter(self) -> None:
        """Charge this account from now until `exit`. Calls nest, across accounts too."""

    def exit(self) -> None: ...

    def expect_own_threads(self) -> None:
        """Each of its threads will call `enter`, so other Python threads do not work for it."""

    def reader(self) -> Callable[[], int]:
        """The cheapest way to read requested bytes while entered: it runs after every layer."""

    def usage(self) -> Usage:
        """May ask the driver, so it is for the ends of phases."""

    def read_outside_torch(self) -> int:
        """Cheap enough to sample between requests, but other processes' growth may be in it.

        Only its changes mean anything, and `usage` confirms them.
        """

    def take_peak(self) -> int:
        """The most requested bytes since the last call. The engine's own peak is unaffected."""

    def begin_call(self) -> None:
        """Call while entered. It is cheap enough for every request, and so is `call_bytes`."""

    def call_bytes(self) -> tuple[int, int]:
        """What has been taken since `begin_call`: at the most, and now."""

    def take_refused(self) -> Refused | None:
        """The largest allocation that the device has refused since the last call."""

    def give_up(self, addresses: Collection[int]) -> None:
        """Those of its blocks are nobody's from now on."""

    def take_fragmentation(self) -> int | None:
        """Peak reserved less peak allocated and idle pools, since the last call.

        None without a cache.
        """

    def elsewhere(self) -> dict[int, int] | None:
        """The most bytes it has held on each other device; None if no other is visible."""

    def trace(self, min_size: int | None) -> None:
        """From now on, note the line of each allocation of at least this size. None stops."""

    def serial(self) -> int:
        """No block so far has a larger serial. On hardware this may take a snapshot."""

    def blocks(self) -> list[Block]:
        """Its live allocations on every device."""

    def take_peak_blocks(self) -> list[Block]:
        """The traced allocations alive at the peak since the last call, where that is known."""

    def take_largest_blocks(self) -> "dict[Site, int]":
        """The size of each site's largest traced allocation since the last call, freed or not."""

    def close(self) -> None: ...


class Meter(Protocol):
    tensor_device_type: str  # of the tensors that it sees: "cpu", "cuda" or "npu"
    description: str  # how it counts, in a few words
    tells_threads_apart: bool  # so that a call's bytes are its own, whatever runs beside it

    def open_account(self) -> Account: ...

    def open_default_account(self, *, from_the_start: bool = False) -> Account:
        """It has all that is allocated while no other is entered, until it is closed.

        It is never entered or bound, so it initialises no device. `from_the_start` gives it what
        the process had before its first account, where that can be known.
        """

    def used_if_open(self) -> int | None:
        """As `device_used_bytes`, of the current device. None if to ask would open it."""

    def context_bytes(self) -> int:
        """What this process takes of the current device beside its allocator. May be slow."""

    def unseen(self) -> AbstractContextManager[None]:
        """What is allocated and freed inside leaves no mark on the engine's peak or cache."""

    def device_used_bytes(self, index: int) -> int:
        """Everyone's use of the device, as its free memory shows it."""

    def host_bytes_of_device(self) -> tuple[int, int]:
        """Device bytes that are really this process's host memory: (on the heap, in all).

        Call it just before reading the host's memory: the meter lets go of its own records.
        """

    def snapshot(self, *, keeps_on: bool) -> object:
        """As `torch.cuda.memory._snapshot()` gives it. None without a caching allocator.

        `keeps_on` has the next one include the events from now on.
        """

    def free_workspaces(self) -> None:
        """Those that libraries keep for the process, if an instance was charged for them."""

    def take_notes(self) -> list[str]:
        """What a reader should know about the figures, such as a fallback that was needed."""
