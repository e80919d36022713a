"""By how much an instance grows with each request, sleep or weight update."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from pytest_memprofile._data.faults import AT_LIMITS
from pytest_memprofile._data.places import Sizes
from pytest_memprofile._data.profile import SERVING, Profile, Requests, Retained
from pytest_memprofile._data.sizes import KiB
from pytest_memprofile._data.trends import MIN_REQUEST_SAMPLES, request_growth

DEVICE, HOST, OUTSIDE_TORCH = "device memory", "host memory", "device memory outside torch"
# What holds the growth: a container that states a limit, any other, or nothing that Python sees.
CACHE, CONTAINER, NATIVE = "caches", "containers", "libraries"

MIN_REPEATS = 8
HEAP_NOISE = 256 * KiB  # over the judged half of a series, however long that is
UNSTEADY = 16 * KiB  # for each request, where the level moves with the input or in a driver's steps
_SMALL_ENTRIES = 2 * KiB  # a batch's containers are seen from half of this
_MIN_BATCHES = 6  # the second half then has three steps, and one of them alone proves nothing
# What a library's cache is taken to gain with a request, if no earlier test was seen to add more.
_UNSEEN_ENTRY = 512 * KiB


@dataclass(frozen=True)
class Growth:
    """In one memory, for each request."""

    memory: str
    size: int
    noise: int
    held: Sequence[int] = ()  # empty for a batch
    kept: Sequence[Retained] = ()
    is_emptied: bool = False  # by one of the last calls, as a queue is, or a leak at shutdown

    @property
    def parts(self) -> Sizes:
        """By what holds it. Holders are measured over other requests, so they agree roughly."""
        if self.is_emptied:  # so no other test can have been spared it
            return {CONTAINER: 0, CACHE: 0}
        named = [group for group in self.kept if group.holder]
        plain = min(sum(group.total_bytes for group in named if not group.bound), self.size)
        cached = min(sum(group.total_bytes for group in named if group.bound), self.size - plain)
        parts = {CONTAINER: plain, CACHE: cached, NATIVE: self.size - plain - cached}
        if parts[NATIVE] <= self.size // 10:
            rest = parts.pop(NATIVE)
            parts[CACHE if cached > plain else CONTAINER] += rest
        return parts


@dataclass(frozen=True)
class Series:
    log: Requests
    role: str = ""  # of a process that has no worker
    unit: str = "request"
    allowances: int = 1
    is_workload: bool = False

    def name(self, memory: str, suffix: str = "") -> str:
        role = self.role.partition(" (pid ")[0]
        subject = f"{memory} for each {self.unit}{suffix}"
        return ": ".join(filter(None, (AT_LIMITS if self.is_workload else "", role, subject)))


def own_series(profile: Profile) -> Iterator[Series]:
    """Of the test's own requests."""
    requests = profile.requests
    for role, log in {"": requests, **requests.processes}.items() if requests else ():
        if log.count >= MIN_REQUEST_SAMPLES:
            yield Series(log, role)
    for phase in profile.phases:
        if phase.repeats and phase.repeats.count >= MIN_REPEATS:
            # Each request in between has its own allowance.
            between = requests.count // phase.repeats.count if requests else 0
            yield Series(phase.repeats, "", phase.name.replace("_", " "), 1 + between)


def series_of(profile: Profile) -> Iterator[Series]:
    """The test's own, and then the workload's."""
    yield from own_series(profile)
    if profile.workload and (log := profile.workload.requests):
        for role, each in {"": log, **log.processes}.items():
            yield Series(each, role, is_workload=True)


def growths(log: Requests) -> Iterator[Growth]:
    def trend(held: Sequence[int], confirmed: int | None) -> int:
        growth = request_growth(log.served, held)
        return growth if confirmed is None else min(growth, confirmed)

    if len(log.served) >= _MIN_BATCHES:
        held = log.device_bytes
        # What only lasts until the next request is as large as its input, which may be random.
        piles_up = log.blocks_gained > 1 or _only_rises(held)
        size = trend(held, log.outlived_on_device)
        yield Growth(DEVICE, size, 0 if piles_up else UNSTEADY, held, log.kept_on_device)
        # With few samples, fewer of the heap's steps are told from a trend.
        noise = HEAP_NOISE * (1 if len(log.served) >= MIN_REQUEST_SAMPLES else 2) // _judged(log)
        held = log.host_bytes
        yield Growth(HOST, trend(held, log.outlived_on_host), noise, held, log.kept_on_host)
        if held := log.outside_torch_bytes:
            yield Growth(
                OUTSIDE_TORCH, trend(held, log.confirmed_outside_torch or 0), UNSTEADY, held
            )
    for memory, count in log.emptied_after.items():
        held, kept, noise = log.device_bytes[:count], log.kept_on_device, 0
        if memory == HOST:
            held, kept, noise = log.host_bytes[:count], log.kept_on_host, HEAP_NOISE // _judged(log)
        size = request_growth(log.served[:count], held)
        if memory == HOST:  # libraries free their threads' buffers when they like
            size = min(size, sum(group.total_bytes for group in kept if group.holder))
        if count >= MIN_REQUEST_SAMPLES and (memory == HOST or _only_rises(held)):
            yield Growth(memory, size, noise, held, kept, is_emptied=True)
    for memory, batch in ((DEVICE, log.batch_on_device), (HOST, log.batch_on_host)):
        if batch is not None:
            yield Growth(memory, sum(g.total_bytes for g in batch), _SMALL_ENTRIES, kept=batch)


def _only_rises(held: Sequence[int]) -> bool:
    return all(a <= b for a, b in pairwise(held[len(held) // 2 :]))


def _judged(log: Requests) -> int:
    return max(log.count // 2, 1)


def spared(name: str, holder: str) -> str:
    """Names what the recorded run may not have had to add, since earlier tests had added it."""
    return f"{name} (earlier tests, in {holder})"


def rates_of(profile: Profile) -> Sizes | None:
    """None if there were too few requests to tell. A rate that is not listed is zero."""
    every_series = tuple(series_of(profile))
    rates: Sizes = {}
    for series in every_series:
        for growth in growths(series.log):
            name, earlier = series.name(growth.memory), _earlier(profile, series, growth.memory)
            found = {spared(name, holder): _rounded_up(size) for holder, size in earlier.items()}
            for key, size in {name: growth.size, **found}.items():
                if 2 * size > growth.noise:
                    rates[key] = max(size, rates.get(key, 0))
    return rates if every_series else None


def _earlier(profile: Profile, series: Series, memory: str) -> Sizes:
    """A cache that outlives a test grows only in whichever test comes first."""
    log = series.log
    seen = dict(log.earlier_rates.get(memory, {}))
    if memory == HOST:
        left = log.earlier_host_bytes // _judged(log)
        seen |= {CACHE: left, NATIVE: min(left, max(seen.get(NATIVE, 0), _UNSEEN_ENTRY))}
    start_up = [phase for phase in profile.phases if phase.name not in SERVING]
    if memory == DEVICE and start_up and (requests := profile.phase("requests")):
        left = (requests.start_bytes - start_up[-1].end_bytes) // _judged(log)
        seen[CACHE] = max(seen.get(CACHE, 0), 0 if series.is_workload else left)
    return seen


def _rounded_up(size: int) -> int:
    return 1 << (size - 1).bit_length() if size > 0 else 0


def allowed_rate(name: str, growth: Growth, stored: Sizes) -> int:
    before = stored.get(name, 0)
    unseen = (min(n, stored.get(spared(name, holder), 0)) for holder, n in growth.parts.items())
    return max(before + _drift(before, growth), sum(unseen) * 5 // 4 + before + growth.noise)


def _drift(rate: int, growth: Growth) -> int:
    """A heap grows in steps, so the same growth's rate varies."""
    return growth.noise + rate // (10 if growth.memory == DEVICE else 4)


def has_workload(profile: Profile) -> bool:
    return profile.workload is not None and profile.workload.state != "due"


def at_limits(table: Sizes) -> Sizes:
    return {key: size for key, size in table.items() if key.startswith(AT_LIMITS)}


def steady_rates(stored: Sizes, profile: Profile) -> Sizes | None:
    """The rates to store. One that is within its allowance keeps its figures."""
    measured = rates_of(profile)
    rates = {} if has_workload(profile) else at_limits(stored)
    by_name: dict[str, list[Growth]] = {}
    for series in series_of(profile):
        for growth in growths(series.log):
            by_name.setdefault(series.name(growth.memory), []).append(growth)
    for name, found in by_name.items():
        keys = (name, *(spared(name, holder) for holder in (CACHE, CONTAINER, NATIVE)))
        old, new = ({k: t[k] for k in keys if k in t} for t in (stored, measured or {}))
        before, growth = old.get(name, 0), max(found, key=lambda each: each.size)
        has_fallen = max(new.values(), default=0) < before - _drift(before, growth)
        has_risen = any(each.size > allowed_rate(name, each, old) for each in found)
        rates |= new if has_fallen or has_risen else old
    return rates if rates or measured is not None else None
