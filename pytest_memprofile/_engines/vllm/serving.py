"""Follows requests through an engine's front end and its scheduler.

Beside a worker they are measured with it. In a process of their own, only host memory is.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from pytest_memprofile._data.faults import AT_LIMITS
from pytest_memprofile._data.host import with_role
from pytest_memprofile._data.messages import Command, Reading
from pytest_memprofile._data.profile import Device, HostMemory, Profile
from pytest_memprofile._engines.vllm.parts import CORE, FRONT_END, Parts
from pytest_memprofile._engines.vllm.probe import WorkerProbe, live_probes
from pytest_memprofile._engines.vllm.releases import FIRST_ID
from pytest_memprofile._own_faults import logged
from pytest_memprofile._probe.growth import Holders
from pytest_memprofile._probe.host_log import HostLog
from pytest_memprofile._probe.host_memory import HostShare
from pytest_memprofile._probe.requests import RequestLog
from pytest_memprofile._processes import link

# The engine id of each engine that the fixture started, by vLLM's own id for it.
engine_ids: dict[str, str] = {}

_by_instance: "weakref.WeakValueDictionary[str, HostProbe]" = weakref.WeakValueDictionary()
# By output processor, and by engine core.
_by_part: "weakref.WeakKeyDictionary[Any, HostProbe | WorkerProbe]" = weakref.WeakKeyDictionary()


def front_end_queues(engine: Any) -> None:
    _probe_of(engine.output_processor, FRONT_END, engine).queue_request()


def core_queues(core: Any) -> None:
    probe = _probe_of(core, CORE, core)
    if probe.parts.get(FRONT_END) is None:  # which has counted it already
        probe.queue_request()


def stepped(part: Any) -> None:
    if isinstance(probe := _by_part.get(part), HostProbe):
        probe.step()


def end_following(core: Any) -> "HostProbe | WorkerProbe":
    """The tests' requests are over, and those that come now are the gate's own."""
    if isinstance(probe := _probe_of(core, CORE, core), HostProbe):
        probe.ask("after_test")
        probe.ask("pause")
        probe.end()
        probe.begin_limits()
    return probe


def ends(part: Any) -> None:
    if isinstance(probe := _by_part.get(getattr(part, "output_processor", part)), HostProbe):
        probe.end()


def _probe_of(key: Any, name: str, part: Any) -> "HostProbe | WorkerProbe":
    if key not in _by_part:
        instance = str(part.vllm_config.instance_id)
        beside = (probe for probe in live_probes.values() if probe.belongs_to(part.vllm_config))
        probe = next(beside, None) or _by_instance.get(instance)
        if probe is None:
            role = "front end" if name == FRONT_END else "scheduler"
            first_id = getattr(part, FIRST_ID, instance)
            probe = _by_instance[instance] = HostProbe(engine_ids.get(first_id, first_id), role)
        _by_part[key] = probe
        probe.parts.add(name, part)
    return _by_part[key]


class HostProbe:
    """Leaves the device alone: to read it would put a context there."""

    def __init__(self, engine_id: str, role: str) -> None:
        self.parts = Parts()
        self._engine_id, self._role = engine_id, role
        self._lock = threading.RLock()  # the gate may ask from another thread
        self._log: RequestLog | None = None
        self._held: list[object] = []
        self._errors: dict[str, None] = {}
        self._paused = False
        self._host = HostLog(self.parts.roots)
        self._on_change = link.connect(self)

    def queue_request(self) -> None:
        with self._measuring():
            if not self._paused:
                self._host.begin_work()
                holders = Holders(self.parts.roots, self.parts.caches)
                self._log = self._log or RequestLog(HostShare(), holders)
                self._log.queue()

    def step(self) -> None:
        if not (self._log and self._log.queued):
            return
        with self._measuring():
            if log := self._log:
                log.arrive(log.queued)
                if log.is_looking:  # or a test that drops its engine would take the leak with it
                    self._held = self.parts.on_host_only()
        self._on_change(False)

    def end(self) -> None:
        with self._measuring():
            if self._log:
                self._log.explain()
                self._host.end_work()
        self._on_change(True)

    def begin_limits(self) -> None:
        with self._measuring():
            self._host.begin_work()

    def host_at_limits(self) -> dict[str, HostMemory]:
        return with_role(self._role, self._host.end_other_work(AT_LIMITS))

    def ask(self, command: Command) -> Reading:
        with self._lock:
            with self._measuring():
                if command in ("pause", "resume"):
                    self._paused = command == "pause"
                elif command != "peek" and self._log:
                    self._log.after_test()
                    self._host.end_work()
            profile = Profile(
                name=self._role,
                pid=os.getpid(),
                device="host",
                device_info=Device("host", 0, "hardware"),
                engine="vllm",
                requests=self._log.summary(0) if self._log else None,
                host=with_role(self._role, self._host.moments if self._log else {}),
                errors=tuple(self._errors),
            )
            if command in ("take", "discard"):
                self._log, self._held = None, []
                self._host.next_test(judged=command == "take")
            return Reading(self._engine_id, profile, active=False, closed=False, role=self._role)

    @contextlib.contextmanager
    def _measuring(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Exception as error:
                self._errors[logged(f"could not measure the {self._role}", error)] = None
