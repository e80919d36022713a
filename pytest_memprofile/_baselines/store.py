"""The baselines folder."""

import contextlib
import fcntl
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from pytest_memprofile._baselines.entries import describe_change, left_at_close, measured_by_module
from pytest_memprofile._baselines.file_format import Entries, Key, read_entries, render_entries
from pytest_memprofile._baselines.known_faults import faults_to_store
from pytest_memprofile._baselines.layout import file_of, is_under_root, split_id, stored_modules
from pytest_memprofile._baselines.stale import (
    StaleEntry,
    exists_under,
    instances_seen,
    possible_roots,
    stale_in_module,
    wrong_root,
)
from pytest_memprofile._checks.limits import figures_to_store
from pytest_memprofile._data.figures import Figures, figures_of
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.report import TestRecord, late_verdicts
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._printable import log_line
from pytest_memprofile._stored_files import DRAFT_SUFFIX, write_atomically, writing


class BaselineStore:
    def __init__(self, folder: Path, root: Path | None = None) -> None:
        """`root` is pytest's root. Without it, no module is ever taken for deleted."""
        self.folder = folder
        self._root = root
        self._cache: dict[str, Entries | str] = {}  # by module; text is why it is unreadable
        self._by_test: dict[str, dict[str, Entries]] = {}
        self._leaving: dict[str, list[Figures]] = {}

    def lookup(self, test_id: str, profiles: Iterable[Profile]) -> dict[str, Figures]:
        """The stored figures of those profiles that have any, by `Profile.key`."""
        module, test = split_id(test_id)
        keys = [Key(test, profile.device, profile.key) for profile in profiles]
        entries = self._cached(module) if keys else {}
        return {key.instance: entries[key] for key in keys if key in entries}

    def entries_of(self, test_id: str) -> Entries:
        """The test's entries, for all devices."""
        module, test = split_id(test_id)
        if module not in self._by_test:
            by_test: dict[str, Entries] = {}
            for key, figures in self._cached(module).items():
                by_test.setdefault(key.test, {})[key] = figures
            self._by_test[module] = by_test
        return self._by_test[module].get(test, {})

    def entries_beside(self, test_id: str) -> Entries:
        """All entries of the test's module."""
        return self._cached(split_id(test_id)[0])

    def leaving_memory(self, device: str) -> list[Figures]:
        """The entries of any module in which something outlives an instance or a test."""
        if device not in self._leaving:
            found = self._leaving[device] = []
            for names in stored_modules(self.folder):
                with contextlib.suppress(MemprofileError):  # its own tests say what is wrong
                    entries = self._cached(names[0]).items()
                    found += (f for key, f in entries if key.device == device and f.left)
        return self._leaving[device]

    def update(self, records: Iterable[TestRecord]) -> list[str]:
        """Merge in the records that may be recorded, and say what changed."""
        records = list(records)
        modules = measured_by_module(records)
        late = [(split_id(r.id)[0], v) for r in records for v in late_verdicts(r)]
        if not modules:
            return []
        files = {module: file_of(self.folder, module) for module in sorted(modules)}
        lines = []
        with self._editing() as edits:
            for module, file in files.items():
                entries = edits.open(file)
                for key, (profile, policy, verdicts) in sorted(modules[module].items()):
                    old = entries.get(key)
                    measured = figures_of(profile)
                    if measured.left is None:  # it outlived the test
                        left = left_at_close(late, module, profile, old)
                        measured = replace(measured, left=left)
                    new = entries[key] = replace(
                        figures_to_store(old, measured, profile, policy),
                        known_faults=faults_to_store(old.known_faults if old else (), verdicts),
                    )
                    if new != old:
                        lines.append(log_line(describe_change(module, key, old, new)))
        return lines

    def stale(
        self,
        records: Collection[TestRecord],
        collected: Mapping[str, Collection[str]],
        *,
        device: str | None = None,
        cards: int | None = None,
    ) -> list[StaleEntry]:
        """`collected` has all test ids of each fully collected module, deselected ones too.

        Only the entries of `device`, and of the devices in the records, can be stale: another
        machine may collect other tests. `cards` is how many devices the run had.
        """
        seen = instances_seen(records)
        devices = {device, *(label for _, label in seen)}
        visited = collected.keys() | {split_id(test_id)[0] for test_id, _ in seen}
        roots = possible_roots(self._root, self.folder) if self._root else []
        stale: list[StaleEntry] = []
        root_fits, absent = False, []
        for names in stored_modules(self.folder):
            module = next((name for name in names if name in visited), names[0])
            exists = module in visited or not self._root or exists_under(self._root, names)
            if exists and root_fits and module not in visited:
                continue
            try:
                keys = [key for key in self._cached(module) if key.device in devices]
            except MemprofileError:
                continue  # it may be another tool's. If it is ours, lookup says so
            if exists:
                root_fits = True
                stale += stale_in_module(module, keys, collected.get(module), seen, cards)
                continue
            absent.append(module)
            if not any(exists_under(root, names) for root in roots):
                reason = "the module no longer exists"
                stale += (StaleEntry(module, key, reason) for key in sorted(keys))
        if self._root and absent and not root_fits:
            raise wrong_root(self._root, self.folder, absent[0])
        return stale

    def prune(self, entries: Iterable[StaleEntry]) -> None:
        """Remove the entries, and the files and folders that this leaves empty."""
        by_module: dict[str, list[Key]] = {}
        for entry in entries:
            by_module.setdefault(entry.module, []).append(entry.key)
        if not by_module:
            return
        with self._editing() as edits:
            for module, keys in by_module.items():
                stored = edits.open(file_of(self.folder, module))
                for key in keys:
                    stored.pop(key, None)

    def _cached(self, module: str) -> Entries:
        if module not in self._cache:
            try:
                placed = is_under_root(module)
                self._cache[module] = _read(file_of(self.folder, module)) if placed else {}
            except MemprofileError as error:
                self._cache[module] = str(error)
        entries = self._cache[module]
        if isinstance(entries, str):
            raise MemprofileError(entries)
        return entries

    @contextlib.contextmanager
    def _editing(self) -> Iterator["_Edits"]:
        """Files are read afresh under the lock, so that another run's update is not lost."""
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            # Locking the folder itself leaves no file behind, and ends with the process.
            lock = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            with writing(self.folder):
                fcntl.flock(lock, fcntl.LOCK_EX)
            for draft in self.folder.rglob(f".*{DRAFT_SUFFIX}"):  # left by a killed update
                with contextlib.suppress(OSError):
                    draft.unlink()
            edits = _Edits(self.folder)
            yield edits
            edits.save()
        finally:
            self._cache.clear()
            self._by_test.clear()
            self._leaving.clear()
            os.close(lock)


class _Edits:
    """Files opened for change, which are saved together."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._before: dict[Path, Entries] = {}
        self._after: dict[Path, Entries] = {}

    def open(self, file: Path) -> Entries:
        if file not in self._after:
            self._before[file] = _read(file)
            self._after[file] = dict(self._before[file])
        return self._after[file]

    def save(self) -> None:
        changed = {file: new for file, new in self._after.items() if new != self._before[file]}
        write_atomically({file: render_entries(new, file) for file, new in changed.items() if new})
        for file, new in changed.items():
            if not new:
                self._remove(file)

    def _remove(self, file: Path) -> None:
        with writing(file):
            file.unlink()
        with contextlib.suppress(OSError):  # not empty
            for parent in file.relative_to(self._folder).parents[:-1]:
                (self._folder / parent).rmdir()


def _read(file: Path) -> Entries:
    try:
        file.lstat()
    except FileNotFoundError:
        return {}
    except OSError:
        pass  # out of reach is not absent, and reading it says why
    return read_entries(file)
