"""The figures of a workload, in the sections that a baseline stores."""

from collections.abc import Iterator

from pytest_memprofile._data.places import OTHER, OUTSIDE_TORCH
from pytest_memprofile._data.profile import Profile, Scenario, Step, Workload
from pytest_memprofile._data.sections import Sections, added
from pytest_memprofile._data.sizes import MiB

KEPT, ASLEEP = "kept afterwards", "left by a sleep"
BETWEEN_STEPS = "work between steps"
UNPROFILED = "beyond the profile run"  # what the worst step needs
EVERY_LIMIT = "every limit"  # what is left out of a workload that could not begin
THE_REST = "the rest"  # and of one that could not end

_IN = " in "
_PLACES_STORED = 10
_KINDS = {"mixed": "a mixed forward pass", "adapters": "loading adapters", "sleep": "waking"}


def step_name(scenario: Scenario, step: Step) -> str:
    return f"{_KINDS.get(step.kind, step.kind)}{_IN}{scenario.name}"


def scenario_of(section: str) -> str:
    return section.split(_IN, 1)[-1]


def measured_steps(workload: Workload) -> Iterator[tuple[Scenario, Step]]:
    """Of the scenarios that ran to their end, or to the end of the device's memory."""
    for scenario in workload.scenarios:
        if scenario.out_of_memory or not scenario.raised:
            yield from ((scenario, step) for step in scenario.steps)


def held_at(profile: Profile, step: Step) -> int:
    """All that counts against the budget. As for `fraction`, graphs and the driver do not."""
    added_outside = profile.workload.outside_torch_bytes if profile.workload else 0
    beside = profile.outside_torch_bytes - profile.driver_bytes + profile.unowned_bytes
    return step.peak_bytes + beside + added_outside


def gaps_in(workload: Workload) -> dict[str, str]:
    """What could not be exercised, and why."""
    errors = {s.name: s.raised for s in workload.scenarios if s.raised and not s.out_of_memory}
    return errors | workload.left_out


def sections_of_workload(profile: Profile) -> Sections | None:
    workload = profile.workload
    if workload is None or not (steps := list(measured_steps(workload))):
        return None
    sections = {step_name(scenario, step): step.places for scenario, step in steps}
    if workload.kept is not None:
        sections[KEPT] = added(workload.kept, {OUTSIDE_TORCH: workload.outside_torch_bytes})
        sections[BETWEEN_STEPS] = workload.between_steps
    if workload.asleep is not None:
        sections[ASLEEP] = workload.asleep
    if profile.phase("profile_run"):
        highest = max(sum(step.places.values()) for _, step in steps)
        sections[UNPROFILED] = {OTHER: max(highest - profile.activation_bytes, 0)}
    return sections


def abridged_steps(sections: Sections) -> Sections:
    """Short enough to review: each one's largest places, with the rest as one."""
    short = {}
    for section, sizes in sections.items():
        largest = sorted(sizes.items(), key=lambda item: (-item[1], item[0]))[:_PLACES_STORED]
        named = {name: size for name, size in largest if size >= MiB and name != OTHER}
        rest = sum(sizes.values()) - sum(named.values())
        short[section] = {**named, OTHER: rest} if rest or not named else named
    return short
