"""A merged file with conflict markers. Whichever side of each is kept, the file can be read."""

import json
from pathlib import Path

from pytest_memprofile._baselines.file_format import BASELINE_FORMAT, Key, render_entries
from pytest_memprofile._baselines.merging import Merged
from pytest_memprofile._printable import log_line
from pytest_memprofile._stored_files import encode

REMEDY = "keep either side, then record it again with pytest --memprofile-update"


def describe_conflict(key: Key, reason: str) -> str:
    return log_line(f"{key.test}, {key.instance} on {key.device}: {reason}")


def between_markers(ours: bytes, theirs: bytes, reason: str) -> bytes:
    ours, theirs = (t + b"\n" if t and not t.endswith(b"\n") else t for t in (ours, theirs))
    opening, closing = encode(f"<<<<<<< ours: {reason}\n"), encode(f">>>>>>> theirs: {REMEDY}\n")
    return opening + ours + b"=======\n" + theirs + closing


def render_conflicts(merged: Merged, path: Path) -> bytes:
    sides = [json.loads(render_entries(e, path))["tests"] for e in (merged.ours, merged.theirs)]
    groups = [[test] for test in sorted(sides[0].keys() | sides[1].keys())]
    # The last test has no comma, so the last group must be there whichever side is kept.
    while len(groups) > 1 and not all(side.keys() & groups[-1] for side in sides):
        groups[-2:] = [groups[-2] + groups[-1]]
    reasons: dict[str, list[str]] = {}
    for key, reason in merged.conflicts.items():
        reasons.setdefault(key.test, []).append(describe_conflict(key, reason))
    parts = [encode(f'{{\n  "format": {BASELINE_FORMAT},\n  "tests": {{\n')]
    for group in groups:
        ours, theirs = (_lines(side, group, is_last=group is groups[-1]) for side in sides)
        why = "; ".join(reason for test in group for reason in reasons.get(test, ()))
        parts += _narrowed(ours, theirs, why) if why else ours
    return b"".join([*parts, b"  }\n}\n"])


def _lines(tests: dict[str, object], names: list[str], *, is_last: bool) -> list[bytes]:
    chosen = {name: tests[name] for name in names if name in tests}
    inner = encode(json.dumps(chosen, indent=2, ensure_ascii=False)).split(b"\n")[1:-1]
    if inner and not is_last:
        inner[-1] += b","
    return [b"  " + line + b"\n" for line in inner]


def _narrowed(ours: list[bytes], theirs: list[bytes], reason: str) -> list[bytes]:
    head = _alike(ours, theirs)
    tail = _alike(ours[head:][::-1], theirs[head:][::-1])
    mine, yours = (b"".join(lines[head : len(lines) - tail]) for lines in (ours, theirs))
    return [*ours[:head], between_markers(mine, yours, reason), *ours[len(ours) - tail :]]


def _alike(ours: list[bytes], theirs: list[bytes]) -> int:
    """How many lines they begin with in common."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
