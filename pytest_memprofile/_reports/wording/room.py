"""`out_of_memory` and `headroom`."""

from pytest_memprofile._checks.case import Case, Finding
from pytest_memprofile._checks.room import Headroom, Refused
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._reports.wording.evidence import (
    PHASES,
    context_changes,
)
from pytest_memprofile._reports.wording.text import Evidence, Text, unheld, words


@words.register
def _refused(refused: Refused, found: Finding, case: Case) -> Text:
    profile, refusal = case.profile, refused.largest
    if refusal is None:
        return Text("the device refused no allocation")
    total = profile.device_info.total_bytes
    when = f" {PHASES[refusal.phase]}" if profile.is_instance else ""
    headline = (
        f"{profile.name} was refused {format_size(refusal.size_bytes)}{when}, with "
        f"{format_size(refusal.free_bytes)} of {format_size(total)} free"
    )
    own = refusal.held_bytes if profile.is_instance else profile.peak_bytes
    evidence = [
        *([("where", refusal.line)] if refusal.line else []),
        *_holders(profile, own, max(total - refusal.free_bytes - own, 0)),
    ]
    if refused.stored is None:
        return Text(unheld(headline) if found.baseline_missing else headline, evidence)
    headline = f"{headline} (baseline {format_size(refused.stored)})"
    if found.status == "pass":
        return Text(headline)
    evidence += [("cause", "the error was caught, so no peak shows it"), *context_changes(case)]
    return Text(headline, evidence)


@words.register
def _headroom(room: Headroom, found: Finding, case: Case) -> Text:
    profile, own = case.profile, room.fullest.own_bytes
    free = f"{format_size(room.free)} of the device is free {PHASES[room.fullest.phase]}"
    baseline = f"(baseline {format_size(room.stored)})"
    if found.status == "pass":
        return Text(f"{free} {baseline}")
    others = profile.device_info.total_bytes - room.free - own
    headline = f"only {free}, down by {format_size(room.stored - room.free)} {baseline}"
    return Text(headline, [*_holders(profile, own, others), *context_changes(case)])


def _holders(profile: Profile, own: int, others: int) -> Evidence:
    yield "held", f"{format_size(own)} by {profile.name}, {format_size(others)} by others"
    for number, (name, size) in enumerate(sorted(profile.beside.items(), key=lambda n: -n[1])):
        yield "" if number else "others", f"{name}, with {format_size(size)} at its peak"
