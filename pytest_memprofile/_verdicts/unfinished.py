"""A test that did not get to its end, and that pytest would not count as a failure."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from pytest_memprofile._data.figures import SHARED, Figures, figures_of
from pytest_memprofile._data.profile import SERVING, Profile, name_and_rank
from pytest_memprofile._data.report import SKIP, TestRecord, Verdict
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._reports.wording import message

# An allocator's words, and those of an engine that finds no room for its KV cache.
OUT_OF_MEMORY = re.compile(
    r"OutOfMemory|out of memory|No available memory|available KV cache memory"
)


def refused_before_skip(record: TestRecord) -> list[Verdict]:
    """For a test that was skipped or failed as expected. They count if it once ran to its end."""
    if "out_of_memory" in record.policy.disabled:
        return []
    left = "failed as expected" if record.outcome == "xfailed" else "was skipped"
    return [
        Verdict(
            check=SKIP,
            instance=profile.name,
            rank=profile.rank,
            status="fail",
            message=message(
                f"{profile.key} ran out of memory, and a test that once fitted then {left}",
                [("refused", refusal), *([("reason", record.reason)] if record.reason else [])],
            ),
        )
        for profile in record.instances
        if (refusal := _refusal(profile))
    ]


def _refusal(profile: Profile) -> str | None:
    # What a shared instance survived as it started is no one test's, and is judged with start-up.
    is_all_own = profile.raised or SHARED not in profile.context
    if refusals := [r for r in profile.refusals or () if is_all_own or r.phase in SERVING]:
        last = refusals[-1]
        where = f", at {last.line}" if last.line else ""
        return f"{format_size(last.size_bytes)} with {format_size(last.free_bytes)} free{where}"
    errors = filter(None, (profile.raised, profile.died))
    return next(filter(OUT_OF_MEMORY.search, errors), None)


def stopped_early(
    stopped_by: str | None,
    profiles: Sequence[Profile],
    baselines: Mapping[str, Figures],
    vanished: Collection[str],
) -> list[Verdict]:
    """For a test whose own failure did not count. No new baseline mends these."""
    if stopped_by is None:
        return []
    shortfalls = dict(work_left_out(profiles, baselines))
    new = {profile.key for profile in profiles if profile.is_instance} - baselines.keys()
    if len(vanished) > len(new):  # else they may have been renamed
        shortfalls |= {name_and_rank(key)[0]: "was not started or used" for key in vanished}
    evidence = [
        ("at", stopped_by),
        ("fix", "mend that; if the test is meant to do less, delete its baseline and record it"),
    ]
    return [
        Verdict(
            check="stopped_early",
            instance=name,
            status="fail",
            message=message(f"the test stopped short of its baseline: {name} {what}", evidence),
        )
        for name, what in shortfalls.items()
    ]


def work_left_out(
    profiles: Sequence[Profile], baselines: Mapping[str, Figures]
) -> Iterator[tuple[str, str]]:
    """Each instance that did less than its baseline holds, and what it lacks."""
    for name in dict.fromkeys(profile.name for profile in profiles if profile.is_instance):
        # All ranks together, since any data-parallel replica may get a request.
        now = [figures_of(profile) for profile in profiles if profile.name == name]
        stored = [figures for key, figures in baselines.items() if name_and_rank(key)[0] == name]
        made, held = (sum(each.request_count or 0 for each in side) for side in (now, stored))
        if made < held:
            yield name, f"got {made:,} of {held:,} requests"
        elif _lacks("sleep_left_bytes", now, stored):
            yield name, "was not put to sleep"
        elif _lacks("requests_peak_bytes", now, stored):
            yield name, "got no request"


def _lacks(figure: str, now: Sequence[Figures], stored: Sequence[Figures]) -> bool:
    has, had = (any(getattr(f, figure) is not None for f in side) for side in (now, stored))
    return had and not has
