"""Holds a meter against allocations of known sizes, on the device that it is about to measure."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator

import torch

from pytest_memprofile._data.sizes import MiB, format_size
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.protocol import Account, Meter

# Not round, so that a meter which reports what the allocator rounded to is found out.
_SMALL, _LARGER = 1_003, 20_011
_SEEN_BY_DRIVER = 256 * MiB


def prove(meter: Meter, *, quick: bool) -> list[str]:
    """Return a line for each thing that was shown, or raise. Leaves the device as it was."""
    steps: list[Callable[[Meter], str]] = [_counts]
    if not quick:
        steps += [_owners, _threads, _lines, _whole_device]
    with _no_collection(), meter.unseen():
        return [step(meter) for step in steps]


def _counts(meter: Meter) -> str:
    with _account(meter) as account, _charging(account):
        read = account.reader()
        kept = _allocate(meter, _SMALL)
        _expect("an allocation", read(), _SMALL)
        _allocate(meter, _LARGER)
        _expect("what was left after a temporary", read(), _SMALL)
        _expect("the peak", account.take_peak(), _SMALL + _LARGER)
        _expect("the peak after it was taken", account.take_peak(), _SMALL)
        del kept
        _expect("what was left after freeing", read(), 0)
    return "allocations, frees and a temporary's peak are counted to the byte"


def _owners(meter: Meter) -> str:
    with _account(meter) as first, _account(meter) as second:
        with _charging(first):
            given = _allocate(meter, _LARGER)
        with _charging(second):
            kept = _allocate(meter, _SMALL)
        _expect("the first of two owners", first.usage().requested, _LARGER)
        with _charging(second):
            del given
        _expect("an owner whose memory another freed", first.usage().requested, 0)
        _expect("the owner that freed it", second.usage().requested, kept.nbytes)
    return "two owners are kept apart, also when one frees the other's memory"


def _threads(meter: Meter) -> str:
    with _account(meter) as account, _charging(account):
        kept: list[torch.Tensor] = []
        device = _allocate(meter, 0).device  # a new thread starts on device 0
        thread = threading.Thread(
            target=lambda: kept.append(torch.empty(_SMALL, dtype=torch.uint8, device=device))
        )
        thread.start()
        thread.join()
        _expect("another thread's allocation", account.reader()(), _SMALL)
        kept.clear()
    return "a helper thread's memory goes to the running owner"


def _lines(meter: Meter) -> str:
    # The meter passes over this package's frames, so the allocation needs a file of its own.
    allocate = eval(compile("lambda make: make()", "proof.py", "eval"))
    with _account(meter) as account, _account(meter) as other:
        account.trace(_LARGER)
        with _charging(account):
            kept = allocate(lambda: _allocate(meter, _LARGER))
        with _charging(other):  # a history that outlived its turn would hand the block over
            _allocate(meter, _SMALL)
        found = [(block.address, block.size, block.line) for block in account.blocks()]
        wanted = [(kept.data_ptr(), _LARGER, "proof.py:1 in <lambda>")]
        if found != wanted:
            raise _failure(f"listed the allocations {found} in place of {wanted}")
    return "an allocation is found by its address, with the line that made it"


def _whole_device(meter: Meter) -> str:
    with _account(meter) as account, _charging(account):
        device, before = account.device, account.usage()
        used = meter.device_used_bytes(device.index)
        size = min(_SEEN_BY_DRIVER, (device.total_bytes - used) // 2)
        kept = _allocate(meter, size)
        grown, after = meter.device_used_bytes(device.index) - used, account.usage()
        del kept
    if abs(grown - size) > size // 4:
        raise _failure(
            f"saw the device's use grow by {format_size(grown)} for {format_size(size)} "
            "(is another program using the device?)"
        )
    if abs(mistaken := after.outside_torch - before.outside_torch) > size // 4:
        raise _failure(f"took {format_size(mistaken)} of a tensor for memory outside torch")
    return f"the device's free memory fell by {format_size(grown)} for {format_size(size)}"


def _allocate(meter: Meter, size: int) -> torch.Tensor:
    # `empty` launches no kernel, so the driver loads nothing that would stay.
    return torch.empty(size, dtype=torch.uint8, device=meter.tensor_device_type)


def _expect(what: str, read: int, known: int) -> None:
    if read != known:
        raise _failure(f"read {what} as {read} bytes in place of {known}")


def _failure(what: str) -> MemprofileError:
    return MemprofileError(
        f"the meter cannot be trusted here: it {what}. It needs torch's own allocator, so unset "
        "any setting that replaces or disables that; `memprofile doctor` repeats this check"
    )


@contextlib.contextmanager
def _account(meter: Meter) -> Iterator[Account]:
    with contextlib.closing(meter.open_account()) as account:
        account.bind()
        yield account


@contextlib.contextmanager
def _charging(account: Account) -> Iterator[None]:
    account.enter()
    try:
        yield
    finally:
        account.exit()


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A collection could free someone's tensor between two readings."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
