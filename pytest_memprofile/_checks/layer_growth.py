"""`layer_growth`: memory that stays allocated from one layer to the next."""

from dataclasses import replace

from pytest_memprofile._checks.case import (
    JUDGED_EARLIER,
    Case,
    Evidence,
    Finding,
    message,
    no_baseline,
    not_measured,
)
from pytest_memprofile._checks.evidence import PHASES, context_changes, kept_lines, sparkline
from pytest_memprofile._data.profile import Stack
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._data.trends import MIN_LAYERS

_NAMES_SHOWN = 3


def layer_growth(case: Case) -> Finding:
    profile = case.profile
    stacks = [s for s in profile.stacks if profile.first_test or s.phase == "requests"]
    if not stacks:
        if profile.compiled_stacks:
            return not_measured(f"{_some(profile.compiled_stacks)} ran inside a compiled graph")
        if profile.stacks:
            return JUDGED_EARLIER
        return not_measured(f"no run of {MIN_LAYERS} or more like layers was called")
    findings = [(_judge(case, stack), stack) for stack in stacks]
    worst, stack = max(findings, key=lambda pair: _severity(pair[0]))
    others = [s.path for f, s in findings if f.status == "fail" and s.path != stack.path]
    if others:
        also = [("also", _some(tuple(dict.fromkeys(others))))]
        return replace(worst, message=message(worst.message, also))
    if worst.status == "pass" and profile.compiled_stacks:
        unseen = _some(profile.compiled_stacks)
        return replace(worst, message=f"{worst.message}; {unseen} is compiled and was not seen")
    return worst


def _severity(finding: Finding) -> tuple[bool, bool, bool, int]:
    failed = finding.status == "fail"
    return failed, not finding.needs_baseline, not finding.baseline_missing, finding.measured or 0


def _judge(case: Case, stack: Stack) -> Finding:
    growth = stack.growth_bytes_per_layer
    headline = f"{stack.path} keeps {format_size(growth)} more after every layer"
    stored = case.baseline.growth(stack.phase, stack.path) if case.baseline else None
    allowed = (stored or 0) + case.tolerance.of(stored or 0)
    against = f"allowed {format_size(allowed)}"
    if stored is not None:
        against = f"baseline {format_size(stored)}, {against}"
    limit = case.policy.max_layer_growth

    if stack.autograd and stack.phase == "profile_run" and growth > 0:
        why = against if stored == 0 else "no baseline allows autograd in a profile run"
        return Finding("fail", message(f"{headline} ({why})", _explain(case, stack)), growth, 0)
    if limit is not None and growth > limit:
        text = message(f"{headline} (limit {format_size(limit)})", _explain(case, stack))
        return Finding("fail", text, growth, limit)
    if growth <= allowed:
        text = f"{stack.path} keeps {format_size(growth)} a layer ({against})"
        return Finding("pass", text, growth, allowed)
    if stored is None:
        return no_baseline(headline, growth, _explain(case, stack))
    text = message(f"{headline} ({against})", _explain(case, stack))
    return Finding("fail", text, growth, allowed, needs_baseline=True)


def _explain(case: Case, stack: Stack) -> Evidence:
    if stack.after_layer_bytes:
        ran = len(stack.after_layer_bytes)
        layers = f"{ran} of {stack.layers}" if ran < stack.layers else f"each of {stack.layers}"
        yield f"after {layers} layers  ", sparkline(stack.after_layer_bytes)
    yield "when", PHASES[stack.phase]
    if stack.raised_in:
        yield "stopped", f"in {stack.raised_in}: {stack.raised}"
    cause, fix = _cause_and_fix(stack)
    yield "cause", cause
    yield from kept_lines("kept", stack.kept, each=" a layer")
    yield from context_changes(case)
    yield "fix", fix


def _cause_and_fix(stack: Stack) -> tuple[str, str]:
    if stack.autograd:
        count = len(stack.trainable)
        if count == 0:
            source = "the layers' input requires grad"
        else:
            noun = "parameters a layer require" if count > 1 else "parameter a layer requires"
            source = f"{count} {noun} grad ({_some(stack.trainable)})"
        which = "profile" if stack.phase == "profile_run" else "forward"
        return (
            f"autograd is recording: grad mode is on and {source}",
            f"run the {which} pass under torch.inference_mode()",
        )
    if stack.shape == "sawtooth":
        return (
            "a reference cycle: the tensors are freed only when the garbage collector runs",
            "break the cycle, or hold one side of it weakly",
        )
    if holder := next((group.holder for group in stack.kept if group.holder), None):
        return f"a reference is held by {holder}", "drop the reference once the layer has run"
    return "a reference is held outside Python", "look for a cache in the operator at that line"


def _some(names: tuple[str, ...]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
