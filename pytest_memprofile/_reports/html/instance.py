"""All that was measured of one instance: its figures, its charts and the tensors that it kept."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from pytest_memprofile._data.figures import Figures, figures_of
from pytest_memprofile._data.places import Change, Place, beyond_the_largest
from pytest_memprofile._data.profile import Profile, Retained, Stack
from pytest_memprofile._data.sections import (
    IN_ORDER,
    Sections,
    highest_in_start_up,
    sections_of,
    whole_peak,
)
from pytest_memprofile._data.sizes import format_change, format_size
from pytest_memprofile._reports.digest import (
    LEVEL_NAMES,
    Finding,
    engine_figures,
    message_lines,
)
from pytest_memprofile._reports.html.charts import growth_chart, phases_chart, run_chart
from pytest_memprofile._reports.html.devices import breakdown
from pytest_memprofile._reports.html.markup import Content, Html, tag
from pytest_memprofile._reports.html.places import place_bars

_STACK_CHARTS = 3


def instance_section(profile: Profile, baseline: Figures | None, findings: list[Finding]) -> Html:
    failing = {f.verdict.check for f in findings if f.verdict.fails}
    peak = tag("span", "total", "peak ", tag("b", "", format_size(profile.peak_bytes)))
    about = tag("span", "muted", " · ".join(_about(profile)))
    kept = [_kept_row(when, group) for when, groups in _kept(profile) for group in groups]
    now, stored = figures_of(profile), baseline or Figures()
    in_steps = profile.workload.places if profile.workload else {}
    return tag(
        "section",
        "instance",
        tag("div", "caption", tag("h3", "", profile.key), about, peak),
        breakdown(profile),
        tag("div", "charts", _charts(profile, baseline, failing)),
        (tag("p", "muted", remark) for remark in _remarks(profile)),
        _folded("Tensors kept", ("when", "tensors", "size", "where"), kept, shown=bool(failing)),
        _folded(
            "Layer stacks",
            ("stack", "phase", "layers", "growth per layer", "baseline", "shape"),
            [_stack_row(stack, baseline) for stack in profile.stacks],
        ),
        _folded(
            "Steps at its limits",
            ("step", "takes", "baseline", "largest place"),
            list(_section_rows(now.limits or {}, stored.limits or {}, in_steps)),
            shown=bool(failing & {"step_peak", "worst_request"}),
        ),
        _folded(
            "Highest calls",
            ("call", "takes", "baseline", "largest place"),
            list(_section_rows(now.calls, stored.calls, profile.places or {})),
        ),
        _folded("Checks", ("check", "result", "why"), list(map(_check_row, findings))),
    )


def all_changes(changes: Sequence[Change]) -> Html | None:
    """For a verdict whose message names only the largest."""
    if not beyond_the_largest(changes):
        return None
    rows: list[list[Content]] = [
        [
            tag("b", "", format_change(change.change_bytes)),
            change.kind,
            tag("code", "", str(change.line or change.name), title=change.name),
            change.detail,
        ]
        for change in changes
        if change.kind != "net"
    ]
    return _folded("All places that changed", ("size", "change", "where", "what"), rows)


def _about(profile: Profile) -> Iterator[str]:
    yield f"{profile.engine}{', observed' if profile.observed else ''}"
    yield f"pid {profile.pid}"
    if profile.fraction is not None:
        yield f"fraction {profile.fraction:g}"
    if profile.kv_cache_tokens:
        yield f"{profile.kv_cache_tokens:,} tokens of KV cache"


def _remarks(profile: Profile) -> Iterator[str]:
    if profile.raised:
        yield f"Start-up ended with {profile.raised}"
    yield from (f"Note: {note}" for note in profile.notes)
    if figures := engine_figures(profile):
        yield f"The engine's own figures: {figures}"
    if profile.context:
        yield "Run with " + ", ".join(f"{key} {value}" for key, value in profile.context.items())


def _charts(profile: Profile, baseline: Figures | None, failing: set[str]) -> Iterator[Html]:
    if profile.phases and profile.places is not None:
        yield from _by_place(profile, baseline)
    elif profile.phases:
        keys = {"peak": "peak", "stays": "held at the end"}
        if profile.budget_bytes:
            keys["limit"] = "budget"
        yield _figure("Over the phases", keys, phases_chart(profile.phases, profile.budget_bytes))
    stacks = sorted(profile.stacks, key=lambda stack: -stack.growth_bytes_per_layer)
    for position, stack in enumerate(stacks[:_STACK_CHARTS]):
        # One flat chart shows that layers were seen. The table has the rest.
        if stack.after_layer_bytes and (position == 0 or stack.growth_bytes_per_layer):
            yield _stack_chart(stack, baseline, "layer_growth" in failing)
    if (requests := profile.requests) and len(requests.served) > 2:
        for side, held in (("Device", requests.device_bytes), ("Host", requests.host_bytes)):
            if held and held[-1] > held[0]:
                chart = growth_chart(
                    held,
                    first=f"request {requests.served[0]:,}",
                    last=f"request {requests.served[-1]:,}",
                    baseline_step=None,
                    alarming="request_leak" in failing,
                )
                yield _figure(f"{side} memory between requests", {}, chart)


def _by_place(profile: Profile, baseline: Figures | None) -> Iterator[Html]:
    head, base = sections_of(profile), baseline.places if baseline else None
    phases = [name for name in IN_ORDER if profile.phase(name)]
    if not phases:
        return
    keys = {"stays": "this run", **({} if base is None else {"limit": "baseline"})}
    aside = ", KV cache aside" if profile.kv_cache_bytes else ""
    yield _figure(f"Over the run{aside}", keys, run_chart(phases, head, base))
    # A baseline names the places of these peaks only.
    judged = [name for name in phases if name in (highest_in_start_up(head), "requests")]
    if not judged:
        return
    highest = max(judged, key=lambda name: sum(whole_peak(head, name).values()))
    keys = {"stays": "this run", **({} if base is None else {"grown": "above the baseline"})}
    bars = place_bars(profile, highest, head, base)
    yield _figure(f"The peak of {highest.replace('_', ' ')}, by place", keys, bars)


def _stack_chart(stack: Stack, baseline: Figures | None, failed: bool) -> Html:
    stored = baseline.growth(stack.phase, stack.path) if baseline else None
    alarming = failed and stack.growth_bytes_per_layer > (stored or 0)
    keys = {
        "grown" if alarming else "stays": f"{format_size(stack.growth_bytes_per_layer)} per layer"
    }
    if stored is not None:
        keys["limit"] = f"baseline {format_size(stored)}"
    # The first step is no growth: from the second layer on, the stack's input is held besides.
    skipped = int(len(stack.after_layer_bytes) > 3 and not stack.growth_bytes_per_layer)
    chart = growth_chart(
        stack.after_layer_bytes[skipped:],
        first=f"layer {1 + skipped}",
        last=f"layer {len(stack.after_layer_bytes)} of {stack.layers}",
        baseline_step=stored,
        alarming=alarming,
    )
    return _figure(f"{stack.path}, {stack.phase.replace('_', ' ')}", keys, chart)


def _figure(title: str, keys: dict[str, str], chart: Html) -> Html:
    legend = tag("ul", "legend", (tag("li", "", tag("i", key), text) for key, text in keys.items()))
    return tag("figure", "", tag("figcaption", "", tag("h4", "", title), legend), chart)


def _kept(profile: Profile) -> Iterator[tuple[str, tuple[Retained, ...]]]:
    for stack in profile.stacks:
        yield f"after each layer of {stack.path}", stack.kept
    if profile.requests:
        yield "after each request", profile.requests.kept_on_device
        yield "after each request, on the host", profile.requests.kept_on_host
    if profile.sleep:
        yield "while asleep", profile.sleep.kept
    if profile.teardown:
        yield "after closing", profile.teardown.kept
    for stray in profile.strays or ():
        yield f"on device {stray.index}", stray.kept
    for phase in profile.phases:
        yield f"at the peak of {phase.name.replace('_', ' ')}", phase.largest


def _kept_row(when: str, group: Retained) -> list[Content]:
    places = {"in": group.module, "at": group.line, "held by": group.holder}
    where = [tag("div", "", f"{word} ", tag("code", "", at)) for word, at in places.items() if at]
    what = tag("code", "", f"{group.count} × {group.tensor or 'block'}")
    return [when, what, tag("b", "", format_size(group.total_bytes)), where]


def _stack_row(stack: Stack, baseline: Figures | None) -> list[Content]:
    stored = baseline.growth(stack.phase, stack.path) if baseline else None
    return [
        tag("code", "", stack.path),
        stack.phase.replace("_", " "),
        str(stack.layers),
        tag("b", "", format_size(stack.growth_bytes_per_layer)),
        "none" if stored is None else format_size(stored),
        stack.shape,
    ]


def _section_rows(
    now: Sections, stored: Sections, known: Mapping[str, Place]
) -> Iterator[list[Content]]:
    for name, places in now.items():
        largest = max(places.keys() & known.keys(), key=lambda n: (places[n], n), default=None)
        yield [
            name,
            tag("b", "", format_size(sum(places.values()))),
            format_size(sum(stored[name].values())) if name in stored else "none",
            tag("code", "", str(known[largest].line)) if largest else "",
        ]


def _check_row(finding: Finding) -> list[Content]:
    result = tag("span", f"result {finding.level}", LEVEL_NAMES[finding.level])
    return [tag("code", "", finding.verdict.check), result, message_lines(finding.verdict)[0]]


def _folded(
    title: str, header: Iterable[str], rows: list[list[Content]], *, shown: bool = False
) -> Html | None:
    if not rows:
        return None
    table = tag(
        "table",
        "",
        tag("tr", "", (tag("th", "", name) for name in header)),
        (tag("tr", "", (tag("td", "", cell) for cell in row)) for row in rows),
    )
    summary = tag("summary", "", title, tag("span", "muted", f" {len(rows):,}"))
    return tag("details", "", summary, tag("div", "scroll", table), open=shown)
