"""What a green result covers: how far each engine was taken, and what could not be exercised."""

from collections import Counter
from collections.abc import Iterable, Iterator

from pytest_memprofile._data.profile import Workload
from pytest_memprofile._data.report import TestRecord
from pytest_memprofile._data.steps import EVERY_LIMIT, gaps_in


def protected(records: Iterable[TestRecord]) -> list[tuple[str, int]]:
    """Each statement once, with its number of engines. The gaps come first, with a test's name."""
    engines = {
        p.workload.engine_id if p.workload else id(p): (record.id, p)
        for record in records
        for p in record.instances
        if p.is_engine and p.rank == 0 and not p.raised
    }
    gaps: dict[str, list[str]] = {}
    for test, profile in engines.values():
        for gap in gaps_of(profile.workload):
            gaps.setdefault(gap, []).append(f"{test}, {profile.name}")
    named = [
        (f"{who[0]}{' and others' * (len(who) > 1)}: {gap}", len(who)) for gap, who in gaps.items()
    ]
    reaches = Counter(filter(None, (reach_of(p.workload) for _, p in engines.values())))
    return [*named, *reaches.most_common()]


def reach_of(workload: Workload | None) -> str | None:
    if workload is None or not any(each.reached for each in workload.reach):
        return None
    parts = (f"{each.reached:,} of {each.limit:,} {each.what}" for each in workload.reach)
    return f"taken to {', '.join(parts)}"


def gaps_of(workload: Workload | None) -> Iterator[str]:
    if workload is None:
        yield "not taken to its limits, so only the test's own requests are covered"
        return
    if workload.state == "due":
        yield f"not exercised, {EVERY_LIMIT}: the run ended before the engine did"
    yield from (f"not exercised, {what}: {why}" for what, why in gaps_in(workload).items())
