"""A test's figures as the properties of its JUnit test case."""

from pytest_memprofile._data.report import TestRecord
from pytest_memprofile._printable import printable
from pytest_memprofile._reports.digest import findings_of

_FIGURES = ("budget_bytes", "peak_bytes", "weights_bytes", "activation_bytes", "kv_cache_bytes")


def properties(record: TestRecord) -> list[tuple[str, str]]:
    """Pairs like ("memprofile.vit.peak_bytes", "1024"). The XML writer does the quoting."""
    pairs = []
    for profile in record.instances:
        pairs.append((f"{profile.key}.device", profile.device))
        for name in _FIGURES:
            if (size := getattr(profile, name)) is not None:
                pairs.append((f"{profile.key}.{name}", str(size)))
        if profile.stacks:
            growth = max(stack.growth_bytes_per_layer for stack in profile.stacks)
            pairs.append((f"{profile.key}.growth_bytes_per_layer", str(growth)))
    # A check may give one instance several verdicts, and a property has one value.
    statuses: dict[str, str] = {}
    for finding in findings_of(record):
        verdict = finding.verdict
        statuses.setdefault(f"{verdict.instance_key}.check.{verdict.check}", verdict.status)
    pairs += sorted(statuses.items())
    return [(printable(f"memprofile.{name}"), printable(value)) for name, value in pairs]
