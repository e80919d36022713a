"""Says why an update left out a test that ran."""

from pytest_memprofile._data.report import TestRecord

# The test asked for these, so they are no failure of the update.
BY_CHOICE = {
    "skipped": "it was skipped",
    "xfailed": "it failed as expected",
    "xpassed": "it is marked xfail",
}


def why_not_recorded(record: TestRecord) -> str:
    if record.outcome in BY_CHOICE:
        return BY_CHOICE[record.outcome]
    checks = sorted({v.check for v in record.verdicts if v.fails and not v.needs_baseline})
    return f"no baseline can fix {', '.join(checks)}" if checks else "the test itself failed"
