"""`layer_growth`."""

from dataclasses import replace

from pytest_memprofile._checks.case import Case, Finding
from pytest_memprofile._checks.layer_growth import LayerGrowth, NeverAlone
from pytest_memprofile._data.profile import GARBAGE, Stack
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._reports.wording.evidence import (
    CYCLE,
    PHASES,
    change_lines,
    context_changes,
    kept_lines,
    some,
    sparkline,
)
from pytest_memprofile._reports.wording.text import Evidence, Text, unheld, words

_LAYERS_SHOWN = 16


@words.register
def _never_alone(concurrent: NeverAlone, _: Finding, __: Case) -> Text:
    return Text(f"{some(concurrent.stacks)} never ran alone; make one request by itself")


@words.register
def _growth(growth: LayerGrowth, found: Finding, case: Case) -> Text:
    keeps = f"{growth.stack.path} keeps {format_size(growth.size)}"
    against = f"allowed {format_size(growth.tolerated)}"
    if growth.stored is not None:
        against = f"baseline {format_size(growth.stored)}, {against}"
    if found.status == "pass":
        unseen = case.profile.compiled_stacks
        remark = f"; {some(unseen)} is compiled and was not seen" if unseen else ""
        return Text(f"{keeps} per layer ({against}){remark}")
    allowed = growth.tolerated if found.allowed is None else found.allowed
    if growth.held_by == "autograd" and growth.stored != 0:
        against = "no baseline allows autograd in a profile run"
    elif growth.held_by == "limit":
        against = f"limit {format_size(allowed)}"
    headline = f"{keeps} more {'per layer, on average' if growth.is_mean else 'after every layer'}"
    evidence = [
        *change_lines(growth.changes, case.profile),
        *_explain(case, growth.stack, allowed),
        *([("also", some(growth.others))] if growth.others else []),
    ]
    return Text(unheld(headline) if found.baseline_missing else f"{headline} ({against})", evidence)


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
            source = f"{count} {noun} grad ({some(stack.trainable)})"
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
