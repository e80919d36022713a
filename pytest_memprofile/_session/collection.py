"""Which tests exist, so that a baseline is called stale only if its test is truly gone."""

from typing import Any

import pytest

_ID = pytest.StashKey[str]()
_WORKER_KEY = "memprofile_collected"


def collected_id(item: pytest.Item) -> str:
    """The id as collected, before xdist's --dist loadgroup appends a group to it."""
    return item.stash.get(_ID, item.nodeid)


class Collection:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._ids: dict[str, set[str]] = {}
        self._partial: set[str] = set()

    def whole_modules(self) -> dict[str, set[str]]:
        if self._config.getoption("lf", False):  # it leaves out tests without deselecting them
            return {}
        start, root = self._config.invocation_params.dir, self._config.rootpath
        picked = {(start / a.partition("::")[0]).resolve() for a in self._config.args if "::" in a}
        return {
            path: ids
            for path, ids in self._ids.items()
            if path not in self._partial and (root / path).resolve() not in picked
        }

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        item.stash[_ID] = item.nodeid
        self._ids.setdefault(item.nodeid.partition("::")[0], set()).add(item.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._partial.add(report.nodeid.partition("::")[0])

    def pytest_collection_finish(self) -> None:
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output[_WORKER_KEY] = {path: list(ids) for path, ids in self.whole_modules().items()}

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        for path, ids in getattr(node, "workeroutput", {}).get(_WORKER_KEY, {}).items():
            self._ids.setdefault(path, set()).update(ids)
