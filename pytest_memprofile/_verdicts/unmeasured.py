"""What a baseline or a marker promises, and the run did not measure.

The checks judge what was measured, so by themselves they would pass whatever stops being measured.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from pytest_memprofile._data.figures import MEAN, Figures, figures_of
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Profile, name_and_rank
from pytest_memprofile._data.report import Status, Verdict
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._data.trends import MIN_LAYERS
from pytest_memprofile._reports.wording import message
from pytest_memprofile._reports.wording.evidence import PHASES

# For each figure: the check that holds it, what it is, and why it would be absent.
_FIGURES = {
    "requests_peak_bytes": ("peak", "a peak during requests", "the instance got no request"),
    "startup_peak_bytes": ("peak", "a start-up peak", "it did not start under the gate"),
    "load_overshoot_bytes": ("load_peak", "a loading overshoot", "it did not load under the gate"),
    "budget_bytes": ("fraction", "a budget", "the instance was given no fraction"),
    "kv_cache_bytes": ("kv_floor", "a KV cache", "the instance made none"),
    "fragmentation_bytes": ("fragmentation", "fragmentation", "the allocator reported none"),
    "sleep_left_bytes": ("sleep", "a sleep's remainder", "the test did not put it to sleep"),
}


def with_unmeasured(
    verdicts: Iterable[Verdict],
    profiles: Iterable[Profile],
    baselines: Mapping[str, Figures],
    policy: Policy,
) -> list[Verdict]:
    """Add a failure for each stored figure and stack that has no measurement."""
    missing: dict[str, tuple[Profile, list[tuple[str, str]]]] = {}
    for profile in profiles:
        if profile.key in baselines and not profile.raised and not profile.errors:
            found = list(_unanswered(profile, baselines[profile.key]))
            # Data-parallel replicas share an entry, and any of them may have got the requests.
            if profile.key not in missing or len(found) < len(missing[profile.key][1]):
                missing[profile.key] = profile, found
    failures = [
        Verdict(
            check=check,
            instance=profile.name,
            rank=profile.rank,
            status="fail",
            message=text,
            needs_baseline=True,
        )
        for profile, found in missing.values()
        for check, text in found
        if check not in policy.disabled
    ]
    return overruled(verdicts, failures)


def overruled(verdicts: Iterable[Verdict], by: Sequence[Verdict]) -> list[Verdict]:
    """Each new verdict takes the place of a milder one of its check and instance."""
    checks = {(verdict.check, verdict.instance_key) for verdict in by}
    kept = (v for v in verdicts if v.fails or v.faults or (v.check, v.instance_key) not in checks)
    return [*kept, *by]


def _unanswered(profile: Profile, baseline: Figures) -> Iterator[tuple[str, str]]:
    now = figures_of(profile)
    for name, (check, what, why) in _FIGURES.items():
        stored = getattr(baseline, name)
        if stored is not None and getattr(now, name) is None:
            size = format_size(stored)
            yield check, f"the baseline holds {what} of {size}, which was not measured: {why}"
    if baseline.kv_cache_tokens and now.kv_cache_bytes is not None and now.kv_cache_tokens is None:
        tokens = f"{baseline.kv_cache_tokens:,} tokens of KV cache"
        yield "kv_floor", f"the baseline holds {tokens}, but the engine did not say how many it has"
    phases: Mapping[str, str] = {str(phase): text for phase, text in PHASES.items()}
    stacks = [
        (f"{path} {phases.get(phase, phase)}", _why_unseen(profile, path))
        for phase, stored_stacks in baseline.growth_bytes_per_layer.items()
        for path in dict.fromkeys(name.removesuffix(MEAN) for name in stored_stacks)
        if now.growth(phase, path) is None and path not in profile.concurrent_stacks
    ]
    if stacks:
        (first, why), *others = stacks
        headline = f"the baseline holds the growth of {first}, which was not measured: {why}"
        yield "layer_growth", message(headline, [("also", stack) for stack, _ in others[:8]])


def _why_unseen(profile: Profile, path: str) -> str:
    if path in profile.compiled_stacks:
        return "it is now inside a compiled graph"
    return "its layers were not called, or are gone or renamed"


def vanished_instance(key: str, device: str) -> Verdict:
    name, rank = name_and_rank(key)
    text = (
        f"the baseline holds the instance {key} on {device}, but the test did not start or use it"
    )
    return Verdict(
        check="baseline", instance=name, rank=rank, status="fail", message=text, needs_baseline=True
    )


def unmeasured_limit(profiles: Sequence[Profile], policy: Policy, *, own: bool) -> list[Verdict]:
    """For a marker's `max_layer_growth`. A class's or a module's may be meant for other tests."""
    if policy.max_layer_growth is None or "layer_growth" in policy.disabled:
        return []
    if any(p.stacks or p.concurrent_stacks or p.raised for p in profiles) or not (own or profiles):
        return []
    status: Status = "fail" if own else "warn"
    why, fix = "the test measured no instance", "use memprofile.watch or memprofile.start"
    if compiled := next((p for p in profiles if p.compiled_stacks), None):
        status, why = "fail", f"{compiled.compiled_stacks[0]} is inside a compiled graph"
        fix = "run the model eagerly"
    elif profiles:
        why, fix = f"no run of {MIN_LAYERS} or more like layers was called", "call the model"
    headline = f"the marker's max_layer_growth of {format_size(policy.max_layer_growth)}"
    text = message(f"{headline} was not applied: {why}", [("fix", f"{fix}, or drop the limit")])
    name = (compiled or profiles[0]).name if profiles else ""
    return [Verdict(check="layer_growth", instance=name, status=status, message=text)]
