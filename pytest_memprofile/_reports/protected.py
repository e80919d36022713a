"""What a green result covers: how far each engine was taken, and what could not be exercised."""

from collections import Counter
from collections.abc import Iterable, Iterator

from pytest_memprofile._data.profile import Profile, Workload
from pytest_memprofile._data.steps import gaps_in


def protected(profiles: Iterable[Profile]) -> list[tuple[str, int]]:
    """Each statement once, with its number of engines. The gaps come first."""
    engines = {
        p.workload.engine_id if p.workload else id(p): p
        for p in profiles
        if p.engine == "vllm" and p.rank == 0 and not p.raised
    }
    gaps = Counter(line for p in engines.values() for line in gaps_of(p.workload))
    reaches = Counter(filter(None, (reach_of(p.workload) for p in engines.values())))
    return [*gaps.most_common(), *reaches.most_common()]


def reach_of(workload: Workload | None) -> str | None:
    if workload is None or not any(each.reached for each in workload.reach):
        return None
    parts = (f"{each.reached:,} of {each.limit:,} {each.what}" for each in workload.reach)
    return f"taken to {', '.join(parts)}"


def gaps_of(workload: Workload | None) -> Iterator[str]:
    if workload is None:
        yield "only the tests' own requests were sent; --memprofile-limits sends the largest"
        return
    if workload.state == "due":
        yield "not exercised, every limit: the run ended before the engine did"
    yield from (f"not exercised, {what}: {why}" for what, why in gaps_in(workload).items())
