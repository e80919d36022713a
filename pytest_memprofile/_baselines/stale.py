"""Entries that no test can use any more.

Only proof counts: a test that was skipped or deselected, or that runs on other hardware, keeps
its entries.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from pytest_memprofile._baselines.entries import recordable
from pytest_memprofile._baselines.file_format import Key
from pytest_memprofile._data.report import TestRecord
from pytest_memprofile._printable import log_line

# The instances that each passed test had, by test id and device.
Seen = dict[tuple[str, str], set[str]]


@dataclass(frozen=True)
class StaleEntry:
    module: str
    key: Key
    reason: str

    def __str__(self) -> str:
        test, device, instance = self.key
        return log_line(f"{self.module}::{test}, {instance} on {device}: {self.reason}")


def instances_seen(records: Iterable[TestRecord]) -> Seen:
    seen: Seen = {}
    for record in records:
        if recordable(record):
            for profile in record.instances:
                seen.setdefault((record.id, profile.device), set()).add(profile.key)
            for device, _ in record.vanished:
                seen.setdefault((record.id, device), set())
    return seen


def stale_in_module(
    module: str, keys: Iterable[Key], collected: Collection[str] | None, seen: Seen
) -> Iterator[StaleEntry]:
    """`collected` is all of the module's test ids, or None where that is not known."""
    ids = None if collected is None else set(collected)
    for key in sorted(keys):
        test_id = f"{module}::{key.test}" if key.test else module
        instances = seen.get((test_id, key.device))
        if ids is not None and test_id not in ids:
            yield StaleEntry(module, key, "the module no longer has this test")
        elif instances is not None and key.instance not in instances:
            yield StaleEntry(module, key, "the test no longer has this instance")
