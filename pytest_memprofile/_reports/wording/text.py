"""A headline, and labelled lines of evidence under it."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from pytest_memprofile._checks.case import Case, Finding

Evidence = Iterable[tuple[str, str]]  # a label and its text, for each line under the headline


class Text(NamedTuple):
    headline: str
    evidence: Evidence = ()


@functools.singledispatch
def words(grounds: object, found: Finding, case: Case) -> Text:
    """Each kind of grounds registers its own."""
    raise NotImplementedError(f"{type(grounds).__name__} has no wording")


def describe(found: Finding, case: Case) -> Text:
    return words(found.grounds, found, case)


def message(headline: str, evidence: Evidence = ()) -> str:
    return "\n".join([headline, *(f"  {label:<9} {text}" for label, text in evidence)])


def unheld(headline: str) -> str:
    return f"{headline}, with no baseline to hold it to"
