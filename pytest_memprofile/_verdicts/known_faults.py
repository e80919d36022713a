"""Faults that are lived with: those accepted into a baseline, or those that a base revision has."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pytest_memprofile._data.faults import Fault
from pytest_memprofile._data.matching import match
from pytest_memprofile._data.report import Verdict
from pytest_memprofile._data.sizes import format_size
from pytest_memprofile._reports.wording import message

# Their places are whatever is alive at a peak. `peak` holds those, line by line.
_OF_PEAKS = ("fraction", "neighbour", "profile_covers_run", "worst_request")


def excused(verdict: Verdict, known: Sequence[Fault]) -> Verdict:
    """Known, if each of its faults is, and none has grown or been joined by another."""
    stored = {fault.identity: fault for fault in sorted(known, key=lambda f: f.size_bytes)}
    faults = verdict.faults if verdict.status == "fail" else ()
    if not faults or any(fault.identity not in stored for fault in faults):
        return verdict
    pairs = [(fault, stored[fault.identity]) for fault in faults]
    if worse := [("known", text) for now, before in pairs for text in _how_worse(now, before)]:
        return _with_lines(verdict, verdict.headline, worse)
    now, before = pairs[0]
    fall = before.size_bytes - now.size_bytes
    smaller = f"; it has shrunk by {format_size(fall)}" if fall > now.tolerance_bytes else ""
    return replace(
        _with_lines(verdict, f"{verdict.headline}; known: {before.reason}{smaller}"),
        status="known",
        caused_by=None,
        faults=tuple(_to_store(now, before) for now, before in pairs),
    )


def accepted(verdict: Verdict, reason: str) -> Verdict:
    if verdict.status != "fail" or not verdict.faults:
        return verdict
    faults = tuple(replace(fault, reason=reason) for fault in verdict.faults)
    known = _with_lines(verdict, f"{verdict.headline}; known: {reason}")
    return replace(known, status="known", caused_by=None, faults=faults)


def gone(fault: Fault, instance: str, rank: int) -> Verdict:
    about = f" ({fault.subject})" if fault.subject else ""
    size = f" of {format_size(fault.size_bytes)}" if fault.size_bytes else ""
    return Verdict(
        check=fault.check,
        instance=instance,
        rank=rank,
        status="pass",
        message=f"a fault{size}{about} is gone; it was known: {fault.reason}",
        needs_baseline=True,
        gained_bytes=max(fault.size_bytes, 1),
        faults=(fault,),
    )


def _how_worse(now: Fault, before: Fault) -> Iterator[str]:
    if (rise := now.size_bytes - before.size_bytes) > now.tolerance_bytes:
        was = format_size(before.size_bytes)
        yield f"at {was} ({before.reason}), but it has grown by {format_size(rise)}"
    if now.check in _OF_PEAKS or not before.places:
        return
    for each in match(before.places, now.places, {}, now.places):
        if not each.before and each.after > now.tolerance_bytes:
            yield f"but not its {format_size(each.after)} at {each.name}, which is new"


def _to_store(now: Fault, before: Fault) -> Fault:
    is_same = before.size_bytes - now.size_bytes <= now.tolerance_bytes
    return before if is_same else replace(now, reason=before.reason)


def _with_lines(verdict: Verdict, headline: str, lines: Iterable[tuple[str, str]] = ()) -> Verdict:
    evidence = verdict.message.removeprefix(verdict.headline)
    return replace(verdict, message=message(headline, lines) + evidence)
