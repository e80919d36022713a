"""A plugin for a head's run: it says which of the watched lines each test ran."""

import os
import tempfile
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest

from pytest_memprofile._line_log import marks
from pytest_memprofile._line_log.marks import Place
from pytest_memprofile._session.collection import collected_id

TRACE_NAME = "lines"  # of a file beside the plan


@dataclass(frozen=True)
class LinesEvent:
    test: str
    ran: set[Place]
    traced: set[Place]


@pytest.hookimpl(tryfirst=True, wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    folder = Path(early_config.known_args_namespace.memprofile_plan).parent
    os.environ[marks.FOLDER_VARIABLE] = tempfile.mkdtemp(dir=folder)  # one for each xdist worker
    marks.start()
    early_config.pluginmanager.register(_Tracer(folder / TRACE_NAME), "memprofile-lines")
    return (yield)


class _Tracer:
    def __init__(self, trace: Path) -> None:
        self._trace = trace
        self._collecting: set[Place] = set()
        self._fixtures: dict[str, set[Place]] = {}  # those that serve several tests
        self._ran: set[Place] = set()
        self._traced: set[Place] = set()

    def pytest_collection_finish(self) -> None:
        self._collecting = self._take()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: "pytest.FixtureDef[object]"
    ) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        self._take()
        try:
            return (yield)
        finally:
            self._fixtures[fixturedef.argname] = self._take()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        result = yield
        self._take()
        shared = (self._fixtures.get(name, ()) for name in getattr(item, "fixturenames", ()))
        ran = self._ran.union(self._collecting, *shared)
        with self._trace.open("ab", buffering=0) as trace:
            event = LinesEvent(collected_id(item), ran, self._traced)
            trace.write(msgspec.json.encode(event) + b"\n")
        self._ran, self._traced = set(), set()
        return result

    def _take(self) -> set[Place]:
        taken = marks.take()
        self._ran |= taken.ran
        self._traced |= taken.traced
        return taken.ran
