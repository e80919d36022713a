"""The test as the owner of all that pytest's process allocates outside any instance."""

import contextlib
import os
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_memprofile._backends import backend_of, open_meter
from pytest_memprofile._data.profile import THE_TEST, Profile
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._own_faults import logged
from pytest_memprofile._processes import link

if TYPE_CHECKING:  # it imports torch
    from pytest_memprofile._probe.unowned import Unowned


class TheTest:
    """Imports nothing: a process that has no torch has no tensor either."""

    def __init__(self, spec: DeviceSpec) -> None:
        self._spec, self._pid = spec, os.getpid()
        self._memory: Unowned | None = None
        self._error: str | None = None
        self._used_before: int | None = None
        self._is_set_aside = self._is_late = False
        link.calling_threads.clear()
        self.open()
        self._is_late = True

    def open(self) -> None:
        if self._memory or self._error or self._is_set_aside or not self._can_allocate():
            return
        from pytest_memprofile._probe.unowned import Unowned

        try:
            meter = open_meter(self._spec)
            self._memory = Unowned(meter, THE_TEST, from_the_start=self._is_late)
            self._used_before = None if self._is_late else meter.used_if_open()
        except Exception as error:  # which counts only if the test turns out to have an instance
            self._error = logged("could not measure the test's own memory", error)

    def _can_allocate(self) -> bool:
        package = backend_of(self._spec).torch_package
        return os.getpid() == self._pid and package in sys.modules

    before_instance = open

    def adopt(self, addresses: Collection[int]) -> None:
        if self._memory and os.getpid() == self._pid:
            self._memory.adopt(addresses)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """What is allocated inside is not this test's, since others may have been first."""
        outer, self._is_set_aside = self._is_set_aside, True
        try:
            with contextlib.ExitStack() as aside:
                if self._memory:
                    aside.callback(self._memory.meter.open_default_account().close)
                yield
        finally:
            self._is_set_aside = outer
            if self._memory is None and self._can_allocate():
                self._is_late = False
                self.open()

    def profile(self, like: Profile, fixtures: Mapping[str, object] | None) -> Profile:
        """`fixtures` end with the test. Without them, what it leaves behind is not looked for."""
        self.open()
        blank = Profile(
            name=THE_TEST,
            pid=os.getpid(),
            device=like.device,
            device_info=like.device_info,
            engine="test",
            observed=like.observed,
            shares_process=True,
            places={},
            refusals=(),
            errors=(self._error,) if self._error else (),
        )
        if (memory := self._memory) is None:
            return blank
        work = memory.highest()
        left = None if fixtures is None else memory.left_outside(fixtures)
        # What stays has a figure of its own, and is paid for by whichever test comes first.
        least = work.peak_bytes - (left.left_bytes if left else 0)
        threads = len(link.calling_threads | {threading.get_ident()})
        work = replace(work, least_bytes=least // threads)
        # Before it had opened the device, all that it holds was yet to come.
        used = 0 if self._used_before is None and work.peak_bytes else self._used_before
        return replace(
            blank,
            peak_bytes=work.peak_bytes,
            calls=(work,),
            teardown=left,
            places=memory.places,
            refusals=memory.refusals,
            least_others_bytes=used,
            driver_bytes=memory.meter.context_bytes(),
        )

    def close(self) -> None:
        memory, self._memory, self._is_set_aside = self._memory, None, True
        if memory:
            memory.close()


def lift_thread_limit() -> None:
    if limit := sys.modules.get("pytest_memprofile._probe.thread_limit"):
        limit.lift()
