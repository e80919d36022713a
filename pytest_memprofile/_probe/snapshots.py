"""Saves the allocator's snapshots for PyTorch's own viewer, where the run asks for them."""

import os
import pickle
from pathlib import Path
from urllib.parse import quote

from pytest_memprofile._data.messages import SNAPSHOTS_VARIABLE
from pytest_memprofile._meters.protocol import Meter

REQUEST = "request"  # the last moment that is saved


class Snapshots:
    def __init__(self, meter: Meter) -> None:
        self._meter, self._folder = meter, os.environ.get(SNAPSHOTS_VARIABLE)
        # pytest's own name for the test, which a shared instance keeps from its first.
        self._test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
        self._saved: set[str] = set()
        if self._folder:
            meter.snapshot(keeps_on=True)

    def save_first(self, moment: str, instance: str, rank: int) -> None:
        if not self._folder or moment in self._saved:
            return
        self._saved.add(moment)
        folder = Path(self._folder, _as_file_name(self._test))
        folder.mkdir(parents=True, exist_ok=True)
        name = f"{_as_file_name(instance)}-rank{rank}-{os.getpid()}-{moment}.pickle"
        snapshot = self._meter.snapshot(keeps_on=REQUEST not in self._saved)
        (folder / name).write_bytes(pickle.dumps(snapshot))


def _as_file_name(text: str) -> str:
    return quote(text.replace("/", ".").replace("::", "."), safe="[]")[-150:].lstrip(".")
