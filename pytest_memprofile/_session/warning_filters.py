"""Applies the user's warning filters to the checks' warnings."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytest_memprofile._data.report import Verdict
from pytest_memprofile._errors import BaselineWarning, CheckWarning, MemprofileWarning
from pytest_memprofile._reports.wording import message


def filtered(verdicts: Iterable[Verdict]) -> Iterator[Verdict]:
    for verdict in verdicts:
        category = BaselineWarning if verdict.needs_baseline else CheckWarning
        action = _action(category, f"{verdict.check}: {verdict.headline}")
        if verdict.status == "warn" and action == "error":
            why = "note", f"a warning filter makes this {category.__name__} an error"
            yield replace(verdict, status="fail", message=message(verdict.message, [why]))
        elif verdict.status != "warn" or action != "ignore":
            yield verdict


def _action(category: type[Warning], text: str) -> str | None:
    """Only filters that name our classes count, so that a blanket `error` fails no sound test."""
    for action, pattern, named, *_ in warnings.filters:
        is_ours = named in (category, MemprofileWarning)
        if is_ours and (pattern is None or pattern.match(text)):
            return action
    return None
