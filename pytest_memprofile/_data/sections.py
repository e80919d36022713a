"""An instance's bytes by place, in the sections that a baseline stores.

Each phase has what it kept, and its peak above what earlier phases had kept. So a weight stands in
one section only, and every figure is a sum of sections. The KV cache is left out.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import get_args

from pytest_memprofile._data.places import ADOPTED, GRAPHS, OTHER, OUTSIDE_TORCH, Sizes
from pytest_memprofile._data.profile import SERVING, START_UP_PEAKS, Phase, PhaseName, Profile
from pytest_memprofile._data.sizes import KiB

Sections = dict[str, Sizes]

START_UP: tuple[PhaseName, ...] = tuple(n for n in get_args(PhaseName) if n not in SERVING)
IN_ORDER: tuple[PhaseName, ...] = (*START_UP, "requests")  # which stands for all of serving
BESIDE_TENSORS = "beside tensors"
LARGEST_BLOCK = "largest block"  # tells a temporary that lives longer from a new or a larger one

_GROWTH = "growth of "
_SMALLEST_STORED = 512 * KiB
_PLACES_STORED, _BLOCKS_STORED, _STORED_PER_STACK = 50, 10, 4
_PLACES_IN_FORMAT_2 = 26


def kept_by(phase: str) -> str:
    return f"kept by {phase}"


def peak_of(phase: str) -> str:
    return f"peak of {phase}"


def growth_of(path: str, phase: str) -> str:
    return f"{_GROWTH}{path} in {phase}"


def added(*terms: Sizes, less: Iterable[Sizes] = ()) -> Sizes:
    total: Counter[str] = Counter()
    for sizes in terms:
        total.update(sizes)
    for sizes in less:
        total.subtract(sizes)
    return {name: size for name, size in total.items() if size}


def sections_of(profile: Profile) -> Sections:
    sections: Sections = {}
    held: Sizes = {}  # as the last phase ended, KV cache and all
    cache: Sizes = {}
    if profile.phase("load") is None:
        held = sections[kept_by("load")] = {ADOPTED: profile.weights_bytes}

    def less_cache(sizes: Sizes, phase: Phase) -> Sizes:
        absent = sum(cache.values()) - profile.kv_cache_in(phase)
        return added(sizes, {OTHER: absent}, less=[cache])

    before = held
    for name, highest, last in _by_name(profile):
        at_peak = _whole(highest.at_peak, highest.peak_bytes, held)
        at_end = _whole(last.at_end, last.held_bytes, held)
        if name == "kv_cache":
            cache = _largest_part(added(at_end, less=[held]), profile.kv_cache_in(last))
        held, after = at_end, less_cache(at_end, last)
        sections[peak_of(name)] = added(less_cache(at_peak, highest), less=[before])
        if name != "requests" or last.at_end is not None:
            sections[kept_by(name)] = added(after, less=[before])
        before = after
    sections[BESIDE_TENSORS] = added(
        {OUTSIDE_TORCH: profile.outside_torch_bytes, GRAPHS: profile.graph_bytes}
    )
    # What loading keeps is most of its peak, and need not be listed twice.
    load = sections.get(peak_of("load"))
    if load is not None:
        sections[peak_of("load")] = added(load, less=[sections[kept_by("load")]])
    sections[LARGEST_BLOCK] = _largest_blocks(profile.phases)
    for stack in profile.stacks:
        if stack.growth_bytes_per_layer or stack.mean_growth_bytes_per_layer:
            places = ({kept.place.name: kept.total_bytes} for kept in stack.kept if kept.place)
            sections[growth_of(stack.path, stack.phase)] = added(*places)
    return {section: sizes for section, sizes in sections.items() if sizes}


def _by_name(profile: Profile) -> Iterator[tuple[PhaseName, Phase, Phase]]:
    """For each name, the phase that peaked highest and the one whose end counts."""
    start_up = [phase for phase in profile.phases if phase.name not in SERVING]
    names = [name for name in START_UP if profile.phase(name)]
    for name in names:
        own = [phase for phase in start_up if phase.name == name]
        last = start_up[-1] if name == names[-1] else own[-1]  # phases of warm-up take turns
        yield name, max(own, key=lambda phase: phase.peak_bytes), last
    if serving := [phase for phase in profile.phases if phase.name in SERVING]:
        highest = max(serving, key=lambda phase: phase.peak_bytes - profile.kv_cache_in(phase))
        yield "requests", highest, profile.phase("requests") or serving[-1]


def _whole(named: Sizes | None, total: int, before: Sizes) -> Sizes:
    """Where the places are not known, those from before the phase are taken to be there still."""
    sizes = dict(before) if named is None else {**named, ADOPTED: before.get(ADOPTED, 0)}
    return added(sizes, {OTHER: total - sum(sizes.values())})


def _largest_part(sizes: Sizes, total: int) -> Sizes:
    part: Sizes = {}
    for name, size in _largest_first(sizes):
        part[name] = min(max(size, 0), total)
        total -= part[name]
    return added(part, {OTHER: total})


def _largest_blocks(phases: Iterable[Phase]) -> Sizes:
    blocks = (item for phase in phases for item in phase.largest_blocks.items())
    return dict(sorted(blocks, key=lambda item: item[1]))


def _largest_first(sizes: Sizes) -> list[tuple[str, int]]:
    return sorted(sizes.items(), key=lambda item: (-abs(item[1]), item[0]))


def held_after(sections: Sections, phase: PhaseName) -> Sizes:
    so_far = IN_ORDER[: IN_ORDER.index(phase) + 1]
    return added(*(sections.get(kept_by(name), {}) for name in so_far))


def held_at_peak(sections: Sections, phase: PhaseName) -> Sizes:
    kept = [] if phase == "load" else [sections.get(kept_by(phase), {})]
    return added(held_after(sections, phase), sections.get(peak_of(phase), {}), less=kept)


def whole_peak(sections: Sections, phase: PhaseName) -> Sizes:
    """With what is held beside tensors, as the figures of the peaks are."""
    beside = dict(sections.get(BESIDE_TENSORS, {}))
    if IN_ORDER.index(phase) <= IN_ORDER.index("kv_cache"):
        beside.pop(GRAPHS, None)
    return added(held_at_peak(sections, phase), beside)


def highest_in_start_up(sections: Sections) -> PhaseName:
    return max(START_UP_PEAKS, key=lambda phase: sum(whole_peak(sections, phase).values()))


def places_in(sections: Sections, figure: str) -> Sizes:
    """The places that make up a figure, which is named as in `Figures`."""
    if figure == "startup_peak_bytes":
        return whole_peak(sections, highest_in_start_up(sections))
    if figure == "requests_peak_bytes":
        return whole_peak(sections, "requests")
    if figure == "buffers_bytes":
        return added(held_after(sections, START_UP[-1]), less=[sections.get(kept_by("load"), {})])
    section = {
        "weights_bytes": kept_by("load"),
        "load_overshoot_bytes": peak_of("load"),
        "startup_activation_bytes": peak_of("profile_run"),
        "sampler_warm_up_bytes": peak_of("sampler_warm_up"),
        "requests_activation_bytes": peak_of("requests"),
        "requests_kept_bytes": kept_by("requests"),
    }[figure]
    return sections.get(section, {})


def abridged(sections: Sections) -> Sections:
    """Short enough to review: the largest places, with the rest of each section as one."""
    judged = {"load", "profile_run", "sampler_warm_up", highest_in_start_up(sections)}
    unjudged = set(START_UP) - judged
    candidates = sorted(
        (-abs(size), section, name)
        for section, name, size in _named(sections)
        if abs(size) >= _SMALLEST_STORED and section not in map(peak_of, unjudged)
    )
    chosen = {(section, name) for _, section, name in candidates[:_PLACES_STORED]}
    short: Sections = {}
    for section, sizes in sections.items():
        ordered = _largest_first(sizes)
        if section == LARGEST_BLOCK:
            short[section] = {n: s for n, s in ordered[:_BLOCKS_STORED] if s >= _SMALLEST_STORED}
        elif section.startswith(_GROWTH):
            short[section] = dict(ordered[:_STORED_PER_STACK])
        else:
            named = {name: size for name, size in ordered if (section, name) in chosen}
            short[section] = added(named, {OTHER: sum(sizes.values()) - sum(named.values())})
    return {section: sizes for section, sizes in short.items() if sizes}


def largest_unnamed(sections: Sections) -> int:
    """The most that one place can have had, and still have been stored as part of `other`."""
    sizes = [abs(size) for _, _, size in _named(sections)]
    is_full = len(sizes) >= _PLACES_STORED or len(sizes) == _PLACES_IN_FORMAT_2
    return max(min(sizes) if is_full else 0, _SMALLEST_STORED)


def _named(sections: Sections) -> Iterator[tuple[str, str, int]]:
    for section, sizes in sections.items():
        if section != LARGEST_BLOCK and not section.startswith(_GROWTH):
            yield from ((section, name, size) for name, size in sizes.items() if name != OTHER)
