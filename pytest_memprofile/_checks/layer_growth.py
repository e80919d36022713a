"""`layer_growth`: memory that stays allocated from one layer to the next."""

from dataclasses import replace

from pytest_memprofile._checks.case import (
    JUDGED_EARLIER,
    NOT_YET_RECORDED,
    Case,
    Evidence,
    Finding,
    message,
    no_baseline,
    not_measured,
)
from pytest_memprofile._checks.changes import change_lines, changes_between
from pytest_memprofile._checks.evidence import CYCLE, PHASES, context_changes, kept_lines, sparkline
from pytest_memprofile._checks.limits import fault_of
from pytest_memprofile._data.figures import MEAN
from pytest_memprofile._data.places import Change
from pytest_memprofile._data.profile import GARBAGE, Stack
from pytest_memprofile._data.sections import growth_of
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._data.trends import MIN_LAYERS

_NAMES_SHOWN = 3
_LAYERS_SHOWN = 16


def layer_growth(case: Case) -> Finding:
    profile = case.profile
    stacks = [s for s in profile.stacks if profile.first_test or s.phase == "requests"]
    if not stacks:
        if profile.concurrent_stacks:
            names = _some(profile.concurrent_stacks)
            return Finding("warn", f"{names} never ran alone; make one request by itself")
        if profile.compiled_stacks:
            return not_measured(f"{_some(profile.compiled_stacks)} ran inside a compiled graph")
        if profile.stacks:
            return JUDGED_EARLIER
        return not_measured(f"no run of {MIN_LAYERS} or more like layers was called")
    findings = [(_judge(case, stack), stack) for stack in stacks]
    findings.sort(key=lambda pair: _severity(pair[0]), reverse=True)
    worst, stack = findings[0]
    if failures := [
        replace(f, changes=_changes(case, s)) for f, s in findings if f.status == "fail"
    ]:
        worst = replace(failures[0], hidden=tuple(failures[1:]))
    others = [s.path for f, s in findings if f.status == "fail" and s.path != stack.path]
    if others:
        also = [("also", _some(tuple(dict.fromkeys(others))))]
        return replace(worst, message=message(worst.message, also))
    if worst.status == "pass" and profile.compiled_stacks:
        unseen = _some(profile.compiled_stacks)
        return replace(worst, message=f"{worst.message}; {unseen} is compiled and was not seen")
    return worst


def _severity(finding: Finding) -> tuple[bool, bool, bool, bool, int]:
    failed, warned = finding.status == "fail", finding.status == "warn"
    beyond_baselines = not finding.needs_baseline
    return failed, warned, beyond_baselines, not finding.baseline_missing, finding.measured or 0


def _judge(case: Case, stack: Stack) -> Finding:
    """By its typical layer, and by its mean."""
    stored, growth = case.baseline, stack.growth_bytes_per_layer
    before = stored.growth(stack.phase, stack.path) if stored else None
    headline = f"{stack.path} keeps {format_size(growth)} more after every layer"
    typical = _hold(case, stack, headline, growth, before)
    if typical.needs_baseline and case.is_not_yet_recorded(growth_of(stack.path, stack.phase)):
        return NOT_YET_RECORDED
    if typical.status == "fail" or (growth := stack.mean_growth_bytes_per_layer or 0) == 0:
        return typical
    before = stored.mean_growth(stack.phase, stack.path) if stored else None
    headline = f"{stack.path} keeps {format_size(growth)} more per layer, on average"
    whole = _hold(case, stack, headline, growth, before)
    mean = growth_of(stack.path + MEAN, stack.phase)
    is_unheld = whole.needs_baseline and case.is_not_yet_recorded(mean)
    return typical if whole.status == "pass" or is_unheld else whole


def _hold(case: Case, stack: Stack, headline: str, growth: int, stored: int | None) -> Finding:
    allowed = (stored or 0) + case.tolerance.of(stored or 0)
    against = f"allowed {format_size(allowed)}"
    if stored is not None:
        against = f"baseline {format_size(stored)}, {against}"
    limit = case.policy.max_layer_growth
    fault = fault_of(case, "layer_growth", growth, stack.kept, f"{stack.path} in {stack.phase}")

    is_typical = growth == stack.growth_bytes_per_layer
    if stack.autograd and stack.phase == "profile_run" and growth > 0 and is_typical:
        why = against if stored == 0 else "no baseline allows autograd in a profile run"
        text = message(f"{headline} ({why})", _explain(case, stack, 0))
        return Finding("fail", text, growth, 0, fault=fault)
    if limit is not None and growth > limit:
        text = message(f"{headline} (limit {format_size(limit)})", _explain(case, stack, limit))
        return Finding("fail", text, growth, limit, fault=fault)
    if growth <= allowed:
        text = f"{stack.path} keeps {format_size(growth)} per layer ({against})"
        return Finding("pass", text, growth, allowed)
    if stored is None:
        return no_baseline(headline, growth, _explain(case, stack, allowed))
    # Against a baseline of nothing, all that is kept is new, and is listed below.
    listed = change_lines(_changes(case, stack), case.profile) if stored and is_typical else ()
    text = message(f"{headline} ({against})", [*listed, *_explain(case, stack, allowed)])
    return Finding("fail", text, growth, allowed, needs_baseline=True)


def _changes(case: Case, stack: Stack) -> tuple[Change, ...]:
    if case.baseline is None or not case.by_place:
        return ()
    section = growth_of(stack.path, stack.phase)
    before, after = ((f.places or {}).get(section, {}) for f in (case.baseline, case.figures))
    rise = stack.growth_bytes_per_layer - (case.baseline.growth(stack.phase, stack.path) or 0)
    places = {kept.place.name: kept.place for kept in stack.kept if kept.place}
    return changes_between(case, before, after, rise, places | (case.profile.places or {}))


def _layers_above(stack: Stack, allowed: int) -> Evidence:
    above = {name: size for name, size in stack.growth_by_layer.items() if size > allowed}
    if not above or len(above) >= len(stack.after_layer_bytes):
        return  # the headline says that it is all of them
    names = list(above)
    shown = ", ".join(names[:_LAYERS_SHOWN])
    if rest := len(names[_LAYERS_SHOWN:]):
        shown += f" and {rest} more"
    low, high = format_size(min(above.values())), format_size(max(above.values()))
    size = low if low == high else f"{low} to {high}"
    yield "layers", f"{len(above)} of {stack.layers} keep {size} each: {shown}"


def _explain(case: Case, stack: Stack, allowed: int) -> Evidence:
    if sum(group.total_bytes for group in stack.kept) <= allowed:
        stack = replace(stack, kept=())  # the layer that was looked into is not one at fault
    yield from _layers_above(stack, allowed)
    if stack.after_layer_bytes:
        ran = len(stack.after_layer_bytes)
        layers = f"{ran} of {stack.layers}" if ran < stack.layers else f"each of {stack.layers}"
        yield f"after {layers} layers  ", sparkline(stack.after_layer_bytes)
    yield "when", PHASES[stack.phase]
    if stack.raised_in:
        yield "stopped", f"in {stack.raised_in}: {stack.raised}"
    cause, fix = _cause_and_fix(stack)
    yield "cause", cause
    yield from kept_lines("kept", stack.kept, each=" per layer")
    yield from context_changes(case)
    yield "fix", fix


def _cause_and_fix(stack: Stack) -> tuple[str, str]:
    if stack.autograd:
        count = len(stack.trainable)
        if count == 0:
            source = "the layers' input requires grad"
        else:
            noun = "parameters per layer require" if count > 1 else "parameter per layer requires"
            source = f"{count} {noun} grad ({_some(stack.trainable)})"
        which = "profile" if stack.phase == "profile_run" else "forward"
        return (
            f"autograd is recording: grad mode is on and {source}",
            f"run the {which} pass under torch.inference_mode()",
        )
    holder = next((group.holder for group in stack.kept if group.holder), None)
    if stack.shape == "sawtooth" or holder == GARBAGE:
        return CYCLE[0][1], CYCLE[1][1]
    if holder:
        return f"a reference is held by {holder}", "drop the reference once the layer has run"
    if not stack.kept:
        return "those layers, or the code between them, keep it", "drop it once the layer has run"
    return "a reference is held outside Python", "look for a cache in the operator at that line"


def _some(names: tuple[str, ...]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
