"""Entries that no test can use any more.

Only proof counts: a test that was skipped or deselected, or that runs on other hardware, keeps
its entries.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_memprofile._baselines.entries import recordable
from pytest_memprofile._baselines.file_format import Key
from pytest_memprofile._data.profile import name_and_rank
from pytest_memprofile._data.report import TestRecord
from pytest_memprofile._errors import MemprofileError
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
    module: str,
    keys: Collection[Key],
    collected: Collection[str] | None,
    seen: Seen,
    cards: int | None,
) -> Iterator[StaleEntry]:
    """`collected` is all of the module's test ids, or None where that is not known."""
    ids = None if collected is None else set(collected)
    functions = {test_id.removeprefix(f"{module}::").partition("[")[0] for test_id in ids or ()}
    # A key does not say how many cards there were, and a suite may make its cases from those.
    too_wide = {
        key.test
        for key in keys
        if cards is not None and name_and_rank(key.instance)[1] >= cards
        if key.test.partition("[")[0] in functions
    }
    for key in sorted(keys):
        test_id = f"{module}::{key.test}" if key.test else module
        instances = seen.get((test_id, key.device))
        if ids is not None and test_id not in ids and key.test not in too_wide:
            yield StaleEntry(module, key, "the module no longer has this test")
        elif instances is not None and key.instance not in instances:
            yield StaleEntry(module, key, "the test no longer has this instance")


def exists_under(root: Path, names: Iterable[str]) -> bool:
    return any(os.path.lexists(root / name) for name in names)


def possible_roots(root: Path, folder: Path) -> list[Path]:
    """The way from pytest's root to the baselines. With no config file, any of it can be a root."""
    root, parent = root.resolve(), folder.resolve().parent
    top = Path(os.path.commonpath([root, parent]))
    return [
        path for path in (root, parent, *root.parents, *parent.parents) if path.is_relative_to(top)
    ]


def wrong_root(root: Path, folder: Path, module: str) -> MemprofileError:
    return MemprofileError(
        f"pytest's root, {root}, has no module for any file in {folder}, such as {module}, so none "
        "is taken for stale; give pytest the --rootdir that they were recorded with, or delete the "
        "files if their modules are gone"
    )
