"""Puts the checks' findings into words. Each module words the checks' module of its name."""

from pytest_memprofile._reports.wording import (  # noqa: F401  they register with `words`
    against_baseline,
    at_limits,
    budget,
    host,
    layer_growth,
    not_measured,
    request_leak,
    room,
    unreleased,
)
from pytest_memprofile._reports.wording.text import describe, message

__all__ = ["describe", "message"]
