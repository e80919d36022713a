"""The host memory that an instance holds, as a baseline stores it."""

from collections.abc import Iterator
from typing import NamedTuple

from pytest_memprofile._data.faults import AT_LIMITS
from pytest_memprofile._data.places import Sizes
from pytest_memprofile._data.policy import Tolerance
from pytest_memprofile._data.profile import START_UP, HostMemory, Profile
from pytest_memprofile._data.rates import at_limits, has_workload
from pytest_memprofile._data.sizes import MiB

REQUESTS, CLOSE = "after requests", "after its close"
# Totals, which move from run to run. Every other name is a holder's, and its size is exact.
HEAP, FREED, PINNED = "the process's heap", "the heap that the close freed", "the pinned pool"
TOTALS = (HEAP, FREED, PINNED)
GLOBAL = "the global "  # begins the name of such a holder
# On a virtual device, then on hardware, where drivers and kernel compilers share the heap.
_NOISE_OF_TOTALS = Tolerance(16 * MiB, 0.1), Tolerance(150 * MiB, 0.1)


class Rise(NamedTuple):
    size: int
    allowed: int
    names: Sizes


def with_role(role: str, moments: dict[str, HostMemory]) -> dict[str, HostMemory]:
    return {f"{moment}, in its {role}": memory for moment, memory in moments.items()}


def moments_of(profile: Profile) -> Iterator[tuple[str, HostMemory]]:
    yield from (profile.host or {}).items()
    if profile.workload:
        yield from profile.workload.host.items()


def host_of(profile: Profile) -> Sizes | None:
    if profile.host is None:
        return None
    return {
        f"{moment}: {name}": size
        for moment, memory in moments_of(profile)
        for name, size in memory.held.items()
    }


def stored_at(table: Sizes, moment: str) -> Sizes:
    prefix = f"{moment}: "
    return {key.removeprefix(prefix): size for key, size in table.items() if key.startswith(prefix)}


def of_instance(table: Sizes) -> Sizes:
    """Without what belongs to one test."""
    return {key: size for key, size in table.items() if key.startswith((START_UP, AT_LIMITS))}


def rises(
    memory: HostMemory, stored: Sizes, profile: Profile, tolerance: Tolerance
) -> Iterator[Rise]:
    """That of all the holders together, and then each total's."""
    over = {name: size - stored.get(name, 0) for name, size in memory.added.items()}
    names = {name: size for name, size in over.items() if size > 0 and name not in TOTALS}
    # What has only changed its name or its holder is no rise.
    falls = _falls(memory, stored)
    for name, fall in falls.items():  # or a global that no test has filled yet would excuse any
        if name.startswith(GLOBAL) and all(abs(n - fall) > fall // 100 for n in names.values()):
            falls[name] = 0
    size = min(sum(names.values()) - _of_holders(falls), _of_holders(memory.added))
    yield Rise(max(size, 0), tolerance.of(_of_holders(stored)), names)
    for name in TOTALS:
        if over.get(name, 0) > 0:
            yield Rise(
                over[name], _noise(stored.get(name, 0), profile, tolerance), {name: over[name]}
            )


def _of_holders(sizes: Sizes) -> int:
    return sum(size for name, size in sizes.items() if name not in TOTALS)


def _falls(memory: HostMemory, stored: Sizes) -> Sizes:
    return {name: max(size - memory.held.get(name, 0), 0) for name, size in stored.items()}


def _noise(total: int, profile: Profile, tolerance: Tolerance) -> int:
    noise = _NOISE_OF_TOTALS[profile.device_info.mode == "hardware"]
    return max(noise.of(total), tolerance.of(total))


def steady_host(stored: Sizes, profile: Profile, tolerance: Tolerance) -> Sizes:
    """The table to store. A moment that is within its tolerance keeps its figures."""
    table = {} if has_workload(profile) else at_limits(stored)
    for moment, memory in moments_of(profile):
        old = stored_at(stored, moment)
        falls = _falls(memory, old)
        is_steady = (
            all(rise.size <= rise.allowed for rise in rises(memory, old, profile, tolerance))
            and _of_holders(falls) <= tolerance.of(_of_holders(old))
            and all(fall <= _noise(old[name], profile, tolerance) for name, fall in falls.items())
        )
        table |= {f"{moment}: {n}": size for n, size in (old if is_steady else memory.held).items()}
    return table
