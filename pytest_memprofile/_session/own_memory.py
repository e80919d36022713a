"""Has each test own what no instance does, from its first fixture to the end of its body."""

import contextlib
import os
from collections.abc import Generator
from typing import Any

import pytest

from pytest_memprofile._backends import backend_of
from pytest_memprofile._baselines import BaselineStore
from pytest_memprofile._data.figures import THREADS
from pytest_memprofile._data.messages import THREADS_VARIABLE
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._engines.the_test import TheTest, lift_thread_limit
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._patching import when_imported
from pytest_memprofile._processes import link
from pytest_memprofile._session.collection import collected_id

_Wrapper = Generator[None, Any, Any]


class OwnMemory:
    def __init__(self, spec: DeviceSpec, store: BaselineStore) -> None:
        self._spec, self._store = spec, store
        self._test: TheTest | None = None
        self._shared_fixtures: set[str] = set()
        self._is_on_cpu = backend_of(spec).computes_on_cpu
        if not backend_of(spec).has_caching_allocator:  # which remembers what came before
            when_imported("torch", self._open)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> _Wrapper:
        __tracebackhide__ = True
        self._end()
        if self._is_on_cpu:
            os.environ[THREADS_VARIABLE] = self._threads_of(collected_id(item))
        if "benchmark" not in getattr(item, "fixturenames", ()):  # timed rounds run unmeasured
            link.unowned = self._test = TheTest(self._spec)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> _Wrapper:
        __tracebackhide__ = True
        if request.scope == "function" or self._test is None:
            return (yield)
        self._shared_fixtures.add(fixturedef.argname)
        with self._test.set_aside():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> _Wrapper:
        __tracebackhide__ = True
        self._end()
        return (yield)

    def profile(self, instances: list[Profile], *, body_passed: bool) -> Profile | None:
        # On the generic device, its tensors cannot be told from those of vLLM's front end.
        has_front_end = self._is_on_cpu and any(p.engine == "vllm" for p in instances)
        if self._test is None or has_front_end:
            return None
        fixtures = {n: v for n, v in link.test_objects().items() if n not in self._shared_fixtures}
        return self._test.profile(instances[0], fixtures if body_passed else None)

    def _open(self, _: object) -> None:
        if self._test:
            self._test.open()

    def _threads_of(self, test_id: str) -> str:
        with contextlib.suppress(MemprofileError):  # judging the test says what is wrong
            label, entries = self._spec.virtual_device().label, self._store.entries_of(test_id)
            counts = (f.context.get(THREADS, "") for k, f in entries.items() if k.device == label)
            return max(filter(str.isdecimal, counts), key=int, default="")
        return ""

    def _end(self) -> None:
        lift_thread_limit()
        os.environ.pop(THREADS_VARIABLE, None)
        test, self._test, link.unowned = self._test, None, None
        if test:
            test.close()
