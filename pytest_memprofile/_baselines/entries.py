"""Which measurements may become baselines, and how a change to one reads."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_memprofile._baselines.file_format import Key
from pytest_memprofile._baselines.layout import split_id
from pytest_memprofile._data.figures import (
    COUNTS,
    HELD_AS_SUMS,
    SHARED,
    SIZES,
    TABLES,
    Figures,
    figures_of,
)
from pytest_memprofile._data.places import Sizes
from pytest_memprofile._data.policy import Policy
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.report import TestRecord, Verdict, late_verdicts
from pytest_memprofile._data.sizes import format_change, format_size

Measured = dict[Key, tuple[Profile, Policy, list[Verdict]]]


def recordable(record: TestRecord) -> bool:
    """The test passed, or would have with a new baseline. A bug is never recorded as normal."""
    failures = [verdict for verdict in record.verdicts if verdict.fails]
    if not record.body_passed or not all(verdict.needs_baseline for verdict in failures):
        return False
    return record.outcome == "passed" or (record.outcome == "failed" and bool(failures))


def measured_by_module(records: Sequence[TestRecord]) -> dict[str, Measured]:
    modules: dict[str, Measured] = {}
    late: dict[tuple[str, str], list[Verdict]] = {}
    for record in records:
        for verdict in late_verdicts(record):
            late.setdefault((split_id(record.id)[0], verdict.instance_key), []).append(verdict)
    for record in filter(recordable, records):
        module, test = split_id(record.id)
        for profile in record.instances:
            measured = modules.setdefault(module, {})
            key, candidate = Key(test, profile.device, profile.key), (profile, record.policy)
            # A test may have run more than once. Keep the same run whichever came first.
            if key not in measured or _rank(*candidate) > _rank(*measured[key][:2]):
                verdicts = [v for v in record.verdicts if v.instance_key == profile.key]
                if profile.teardown is None:  # whichever test ran last has the verdict on that
                    verdicts += late.get((module, profile.key), [])
                measured[key] = (*candidate, verdicts)
    return modules


def left_at_close(
    late: Sequence[tuple[str, Verdict]], module: str, profile: Profile, old: Figures | None
) -> Sizes | None:
    """Of an instance that outlived its test. `late` has each late verdict, with its module."""
    identity = profile.context.get(SHARED)
    own = [
        (where != module, verdict.left)
        for where, verdict in late
        if verdict.left is not None and verdict.rank == profile.rank
        if (verdict.shared == identity if identity else verdict.instance == profile.name)
        if identity or where == module  # a session's fixture may close in another module
    ]
    if own:
        return min(own, key=lambda found: found[0])[1]
    return old.left if old and old.left is not None else {} if identity else None


def _rank(profile: Profile, policy: Policy) -> tuple[object, ...]:
    figures = figures_of(profile)
    peaks = (figures.startup_peak_bytes or 0) + (figures.requests_peak_bytes or 0)
    sizes, context = sorted(_sizes(figures).items()), sorted(figures.context.items())
    return profile.first_test, peaks, sizes, context, repr(policy)


def describe_change(module: str, key: Key, old: Figures | None, new: Figures) -> str:
    subject = f"{module}::{key.test}, {key.instance} on {key.device}"
    if old is None:
        return ", ".join([f"added {subject}", *_fault_changes(Figures(), new)])
    return f"changed {subject}: {', '.join(_differences(old, new))}"


def _differences(old: Figures, new: Figures) -> Iterator[str]:
    if (old.limits is None) != (new.limits is None):
        yield "limits dropped" if new.limits is None else "limits (new)"
        old = replace(old, limits=new.limits)
    before, after = _sizes(old), _sizes(new)
    for name in before | after:
        if name not in before:
            yield f"{name} {format_size(after[name])} (new)"
        elif name not in after:
            yield f"{name} dropped"
        elif change := after[name] - before[name]:
            was, now = format_size(before[name]), format_size(after[name])
            yield f"{name} {was} → {now} ({format_change(change)})"
    for name in COUNTS:
        if getattr(old, name) != getattr(new, name):
            yield f"{name} {getattr(old, name) or 'unset'} → {getattr(new, name) or 'unset'}"
    if (old.places is None) != (new.places is None):
        yield "places dropped" if new.places is None else "places (new)"
    yield from _fault_changes(old, new)
    for name in sorted(old.context | new.context):
        was, now = old.context.get(name, "unset"), new.context.get(name, "unset")
        if was != now:
            yield f"{name} {was} → {now}"


def _fault_changes(old: Figures, new: Figures) -> Iterator[str]:
    before, after = ({fault.name: fault for fault in f.known_faults} for f in (old, new))
    yield from (f"known fault {name} dropped" for name in before if name not in after)
    for name, fault in after.items():
        if fault != before.get(name):
            was = f"{format_size(before[name].size_bytes)} → " if name in before else ""
            yield f"known fault {name} {was}{format_size(fault.size_bytes)}"


def _sizes(figures: Figures) -> dict[str, int]:
    sizes = {
        name.removesuffix("_bytes"): size
        for name in SIZES
        if (size := getattr(figures, name)) is not None
    }
    for name in TABLES:
        if (table := getattr(figures, name)) is not None and name in HELD_AS_SUMS:
            sizes[name] = sum(table.values())
        elif table:
            sizes |= {f"{name} of {key}": size for key, size in table.items()}
    sizes |= {f"call of {name}": sum(places.values()) for name, places in figures.calls.items()}
    sizes |= {name: sum(places.values()) for name, places in (figures.limits or {}).items()}
    for phase, stacks in sorted(figures.growth_bytes_per_layer.items()):
        sizes |= {f"growth of {stack} in {phase}": size for stack, size in sorted(stacks.items())}
    return sizes
