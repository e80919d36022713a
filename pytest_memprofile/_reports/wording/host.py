"""`host`."""

from pytest_memprofile._checks.case import Case, Finding
from pytest_memprofile._checks.host import HostRose, HostSteady, lines_of
from pytest_memprofile._data.host import TOTALS, Rise
from pytest_memprofile._data.profile import HostMemory
from pytest_memprofile._data.sizes import format_change, format_size
from pytest_memprofile._reports.wording.evidence import (
    context_changes,
)
from pytest_memprofile._reports.wording.text import Evidence, Text, unheld, words

_SHOWN = 6  # holders, and lines of each


@words.register
def _steady(host: HostSteady, found: Finding, case: Case) -> Text:
    size = format_size(host.size)
    if found.allowed is None:
        return Text(unheld(f"{case.profile.name} holds {size} of host buffers"))
    return Text(f"host memory is up by {size} at most (allowed {format_size(found.allowed)})")


@words.register
def _rose(host: HostRose, _: Finding, case: Case) -> Text:
    (moment, rise), *others = host.rises
    headline = (
        f"{case.profile.name} holds {format_size(rise.size)} more host memory {moment} "
        f"(allowed {format_size(rise.allowed)})"
    )
    evidence = [
        *_holders(rise, host.memory),
        *(("also", _in_brief(*other)) for other in others),
        *context_changes(case),
        ("fix", "free it, or record it if it is meant to stay"),
    ]
    return Text(headline, evidence)


def _in_brief(moment: str, rise: Rise) -> str:
    return f"{format_change(rise.size)} {moment}: {max(rise.names, key=rise.names.__getitem__)}"


def _holders(rise: Rise, memory: HostMemory) -> Evidence:
    largest = sorted(rise.names.items(), key=lambda item: -item[1])
    for name, size in largest[:_SHOWN]:
        yield format_change(size), f"{'in' if name in TOTALS else 'held by'} {name}"
        lines = lines_of(memory, name, rise)
        yield from (("", f"  allocated at {each.line}") for each in lines[:_SHOWN])
        if more := len(lines[_SHOWN:]):
            yield "", f"  and at {more} more; the JSON and HTML reports list them all"
    if rest := [size for _, size in largest[_SHOWN:]]:
        yield format_change(sum(rest)), f"held by {len(rest)} more"
