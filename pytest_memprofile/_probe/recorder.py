"""Follows one instance through its life, and tells each log when to look."""

import contextlib
import gc
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pytest_memprofile._backends import backend_of, open_meter
from pytest_memprofile._collector import collector_paused
from pytest_memprofile._data.figures import THREADS
from pytest_memprofile._data.messages import Command, InstanceTag, Reading
from pytest_memprofile._data.owners import OFF_DEVICE
from pytest_memprofile._data.profile import (
    SERVING,
    EngineKind,
    Phase,
    PhaseName,
    Profile,
)
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._meters.proof import prove
from pytest_memprofile._meters.protocol import Block
from pytest_memprofile._own_faults import logged
from pytest_memprofile._probe import layers, thread_limit
from pytest_memprofile._probe.calls import CallLog, OpenCall
from pytest_memprofile._probe.containers import KnownCache
from pytest_memprofile._probe.device_log import DeviceLog
from pytest_memprofile._probe.growth import Holders
from pytest_memprofile._probe.holders import Roots, Walk
from pytest_memprofile._probe.host_log import HostLog, device_tensors
from pytest_memprofile._probe.host_memory import HostShare
from pytest_memprofile._probe.leftovers import left_after_close, left_outside
from pytest_memprofile._probe.phases import OpenPhase
from pytest_memprofile._probe.places import PlaceLog
from pytest_memprofile._probe.requests import OnDevice, RequestLog
from pytest_memprofile._probe.rest_of_process import RestOfProcess
from pytest_memprofile._probe.serving import ServingLog
from pytest_memprofile._probe.snapshots import REQUEST, Snapshots
from pytest_memprofile._probe.start_up import StartUpLog
from pytest_memprofile._probe.steps import StepLog
from pytest_memprofile._probe.summary import Facts, Summary
from pytest_memprofile._probe.tensors import describe_inputs, storages_in, storages_of
from pytest_memprofile._probe.tracing import LARGE, TracedCalls, Tracing
from pytest_memprofile._probe.versions import library_versions, package_folders
from pytest_memprofile._processes import link

_REPEATS_BEFORE_A_LOOK = 4

_proved: set[DeviceSpec] = set()


class Recorder:
    def __init__(self, spec: DeviceSpec, tag: InstanceTag, engine: EngineKind) -> None:
        if link.unowned:
            link.unowned.before_instance()
        self.spec, self.tag = spec, tag
        self.facts = Facts(tag.name, engine, shares_process=os.getpid() in link.local_gate)
        self.backend, self.meter = backend_of(spec), open_meter(spec)
        self._snapshots = Snapshots(self.meter)
        self._shares_a_lock = self.backend.has_caching_allocator  # with the engine
        self.account = self.meter.open_account()
        self._tracing = Tracing(self.account)
        # On the generic device, the tensors of the rest of vLLM's process are meant for the host.
        has_host_tensors = self.backend.computes_on_cpu and engine == "vllm"
        has_the_rest = not self.facts.shares_process and not has_host_tensors
        self.process = RestOfProcess(self.meter if has_the_rest else None)
        self._errors: dict[str, None] = {}
        fail = self._errors.setdefault  # not a method of ours, which the model would keep alive
        self.layers = layers.LayerLog(self.account, self._tracing, fail)

        # What the engine's adapter supplies.
        self.context: dict[str, str] = {}
        self.on_change: Callable[[bool], None] = lambda urgent: None
        self.roots: Callable[[], Roots] = lambda: self.layers.models
        self.caches: Callable[[], Sequence[KnownCache]] = tuple
        self.process_caches: Callable[[], Roots] = dict  # the engine's own, which outlive it
        self.is_unreferenced: Callable[[], bool] = lambda: True
        self.mapped_kv_cache: Callable[[], int] = int  # so far, through the driver
        self.outside_torch_in_graphs = 0
        self.own_process = self.has_threads = False  # which may work before any call is made

        # Where it is in its life.
        self._lock = threading.RLock()  # the gate may ask from another thread
        self._open: OpenPhase | None = None
        self._nested: OpenPhase | None = None
        self._interrupted: Phase | None = None  # the open phase, as the nested one began
        self._active = True  # in this test
        self.paused = self.closed = False
        self.work_has_ended = False  # the tests' figures are final
        self._made_by_workload: set[Block] = set()
        self._model_is_on: str | None = None

        self._start_up, self._serving = StartUpLog(self.account), ServingLog(HostShare(self.meter))
        self._places, self._device = PlaceLog(self.account), DeviceLog(self.meter, self.account)
        on_device = device_tensors(self.meter, engine)
        self.host_log = HostLog(lambda: self.roots(), self.meter, on_device)
        logs = self.layers, self._places, self._device, self.host_log, self.process
        self._summary = Summary(self.account, *logs, self.context)

    def bind(self) -> None:
        """Take the current device as the instance's own. Call it inside `charged`."""
        self.account.bind()

    def take_sizes_only(self) -> None:
        """Leave out layers, lines and holders, which cost seconds in a large model."""
        self._start_up.explains = self._tracing.enabled = False

    def prove_meter(self) -> None:
        if self.spec not in _proved:
            with self.measuring("the meter failed its proof"):
                prove(self.meter, quick=True)
                _proved.add(self.spec)

    def track(self, models: Mapping[str, nn.Module], *, packages: Collection[str] = ()) -> None:
        """Measure the models' layers."""
        if self._start_up.explains:
            self.layers.track(models)
        self.context.update(library_versions(models.values(), packages))
        self._summary.code.update(package_folders(models.values(), packages))

    def adopt(self, holder: object, models: Iterable[nn.Module]) -> None:
        """Count what it holds that was allocated out of our sight: mapped, packed or earlier."""
        kind, models = self.meter.tensor_device_type, list(models)
        registered, held = storages_of(models, kind), {}
        with self.measuring("could not count what the instance holds"), collector_paused():
            held = storages_in(Walk({"": holder}, everywhere=False), kind)
        owned = {block.address for block in self.account.blocks()}
        adopted = {at: size for at, size in (held | registered).items() if at not in owned}
        self.layers.base_bytes = sum(adopted.values())
        self.facts.unregistered_bytes = sum(
            size for at, size in adopted.items() if at not in registered
        )
        self._model_is_on = next((p.device.type for m in models for p in m.parameters()), None)
        if adopted and (default_owner := self.process.memory or link.unowned):
            default_owner.adopt(adopted)

    @contextlib.contextmanager
    def measuring(self, what_failed: str) -> Iterator[None]:
        """Our own failure is an error of the measurement, and must not stop the engine."""
        try:
            yield
        except Exception as error:
            self.fail(logged(what_failed, error))

    def fail(self, error: str) -> None:
        self._errors[error] = None

    def note(self, note: str) -> None:
        self._summary.notes[note] = None

    def note_refusal(self, size: int, free: int, line: str | None = None) -> None:
        """Of memory that the device has no room for."""
        phase = self._nested.name if self._nested else self.open_phase or "requests"
        self._device.note_refusal(phase, size, free, line, self.layers.base_bytes)

    def _take_refusal(self) -> None:
        if refused := self.account.take_refused():
            self.note_refusal(*refused)

    def note_input(self, args: Any, kwargs: Any) -> None:
        """Keep the sizes of a test's first input, to show when they differ from a baseline's."""
        if (
            not self._serving.has_input and not torch._C._is_tracing()
        ):  # which would record our reading
            self._serving.has_input = True
            if sizes := describe_inputs(args, kwargs):
                self.context["input"] = sizes

    def enter(self) -> "layers.LayerLog | None":
        if self._shares_a_lock:
            link.work.begin()
        self.account.enter()
        outer, layers.running.log = layers.running.log, self.layers
        return outer

    def exit(self, outer: "layers.LayerLog | None") -> None:
        layers.running.log = outer
        if outer is None:
            self.layers.exclusive.leave(threading.get_ident())
        self.account.exit()
        if self._shares_a_lock:
            link.work.end()

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        outer = self.enter()
        try:
            yield
        finally:
            self.exit(outer)

    @contextlib.contextmanager
    def phase(self, name: PhaseName) -> Iterator[None]:
        """One step of start-up."""
        with self.measuring(f"could not begin the phase {name}"):
            self._begin(name)
        self.on_change(True)
        try:
            with self.charged():
                yield
        except BaseException as error:
            self.facts.raised = layers.summarise(error)
            raise
        finally:
            with self.measuring(f"could not measure the phase {name}"):
                self._end_phase()
            self.on_change(True)

    @contextlib.contextmanager
    def nested_phase(
        self,
        name: PhaseName,
        *,
        repeats: bool = False,
        asleep_bytes: int = 0,
        kv_cache_bytes: int | None = None,
    ) -> Iterator[None]:
        """A phase that interrupts another or comes between tests' requests, and is part of neither.

        With `repeats`, it begins one more round of that work, over which memory should not grow.
        """
        if self._is_over:
            yield
            return
        with self.charged():
            if self._nested or (self.paused and name != "sleep"):
                yield
                return
            with self.measuring(f"could not begin the phase {name}"), self._lock:
                self._begin_nested(name, repeats=repeats)
            try:
                yield
            finally:
                with self.measuring(f"could not measure the phase {name}"), self._lock:
                    self._end_nested(asleep_bytes, kv_cache_bytes)
        self.on_change(True)

    def _begin_nested(self, name: PhaseName, *, repeats: bool) -> None:
        self._active = True
        if name in SERVING:
            self.host_log.begin_work()
        if repeats:
            logs = self._serving.repeats
            if name not in logs:
                logs[name] = self._new_log(self._serving.host, first_look=_REPEATS_BEFORE_A_LOOK)
            logs[name].arrive(1)
        self._interrupted = self._so_far(self._open) if self._open else None
        self._start_up.begin_nested(name)
        self._nested = OpenPhase(name, self.account, places=self._places)
        self._tracing.want(self._nested, LARGE)

    def _end_nested(self, asleep_bytes: int, kv_cache_bytes: int | None) -> None:
        self._take_refusal()
        ended, self._nested = self._nested, None
        if ended is None:
            return
        ended.end()
        ended.note_places({})
        self._tracing.want(ended, None)
        phase = replace(self._so_far(ended, asleep_bytes), kv_cache_bytes=kv_cache_bytes)
        self._device.occupancy.sample(ended.name, phase.peak_bytes - phase.end_bytes)
        if ended.name in SERVING:
            self._sample_device(ended.name)
            self._serving.add_nested(phase)
        else:
            self._start_up.add_nested(phase, self.roots())

    def _so_far(self, phase: OpenPhase, asleep_bytes: int = 0) -> Phase:
        seen = phase.so_far(self.layers.base_bytes + self._start_up.kv_cache_outside_torch)
        start, peak, end = (
            max(size - asleep_bytes, 0)  # whole segments sleep, with their idle parts
            for size in (seen.start_bytes, seen.peak_bytes, seen.end_bytes)
        )
        return replace(seen, start_bytes=start, peak_bytes=peak, end_bytes=end)

    def mapped_bytes(self) -> int:
        """What it holds on the device beyond what torch counts. Negative during a sleep."""
        usage = self.account.usage()
        return usage.outside_torch - usage.unmapped

    def mapped_beside_kv_cache(self) -> int:
        return self.mapped_bytes() - self.mapped_kv_cache()

    def add_kv_cache_outside_torch(self, size: int) -> None:
        """From now on the phases' bytes include it, as they would a cache in torch's allocator."""
        with self._lock:
            in_torch = self.facts.kv_cache_bytes or 0
            self._start_up.add_kv_cache_outside_torch(size, in_torch)
            self.mapped_kv_cache = lambda: size
            self.facts.kv_cache_bytes = in_torch + size

    @property
    def open_phase(self) -> PhaseName | None:
        return self._open.name if self._open else None

    def call(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        *,
        arriving: int,
        is_direct: bool = True,
    ) -> Any:
        """Run some of the instance's work, with which `arriving` requests begin."""
        if self.paused or self._is_over:
            return function(*args, **kwargs)
        outer, call, result = self.enter(), None, None
        try:
            try:
                with self._lock:
                    call = self._begin_call(arriving, is_direct, function, args, kwargs)
            except Exception as error:
                self.fail(logged("could not measure a request", error))
            result = function(*args, **kwargs)
            return result
        finally:
            self.layers.end_compiled_passes()
            try:
                self._snapshots.save_first(REQUEST, self.facts.name, self.facts.rank)
                self._end_call(call, result, arriving)
            except Exception as error:
                self.fail(logged("could not measure a request", error))
            self.exit(outer)
            self.on_change(False)

    def _begin_call(self, arriving: int, is_direct: bool, *call: Any) -> OpenCall | None:
        if self._open is None and self._nested is None:
            self.begin_requests()
        if traced := self._serving.traced_calls:
            self._tracing.want(self, LARGE if traced.includes(*call) else None)
        return self._serving.begin_call(call[0], arriving, is_direct=is_direct)

    def _end_call(self, call: OpenCall | None, result: object, arriving: int) -> None:
        with self._lock:
            self._take_refusal()
            calls, requests = self._serving.calls, self._serving.requests
            given_back = calls.end(call, result) if call and calls else 0
            if (call or arriving) and requests and not (self._nested or self._is_over):
                self._device.occupancy.sample("requests", given_back)
                if calls and call and calls.pooled_threads == 1:  # or others free theirs meanwhile
                    requests.end_call()

    def running_call(self) -> object:
        """A token of the call that this thread is in, if any."""
        return self._serving.calls and self._serving.calls.running.get(threading.get_ident())

    def count_further_pass(self) -> None:
        """Of a model that one call runs again and again. Each pass is a request."""
        with self.measuring("could not measure a request"), self._lock:
            if self._serving.requests and not (self.paused or self._is_over):
                self._serving.requests.arrive(1)

    def begin_requests(self) -> None:
        with self._lock:
            self.host_log.begin_work()
            self._begin("requests")
            serving = self._serving
            serving.requests = self._new_log(serving.host)
            if self._open and self.facts.engine != "vllm":  # its steps are told apart at its limits
                serving.calls = CallLog(self.account, self._open, self._places, self.meter)
            if self.backend.has_caching_allocator:
                serving.traced_calls = TracedCalls(self.account)

    def queue_request(self) -> None:
        """A request has been handed in, and will arrive later, perhaps with others."""
        if self.paused or self._is_over:
            return
        with self.measuring("could not measure a request"):
            if self._open is None:
                with self.charged(), self._lock:
                    if self._open is None and self._nested is None:
                        self.begin_requests()
            with self._lock:
                if self._serving.requests:
                    self._serving.requests.queue()

    @property
    def _is_over(self) -> bool:
        """An engine that was dropped is closed though its work never ended."""
        return self.closed or self.work_has_ended

    def _new_log(self, host: HostShare, **options: Any) -> RequestLog:
        device = OnDevice(self.meter, self.account, self._tracing)
        return RequestLog(host, Holders(self.roots, self.caches), device, **options)

    def touch(self) -> None:
        """Have the instance judged with this test."""
        self._active = True

    def stop_measuring(self) -> None:
        """No more work will come, but the model lives on."""
        with self._lock:
            self._end_work()
            self.closed = self._active = True

    def _end_work(self) -> None:
        if self.work_has_ended:
            return
        self.layers.untrack()
        self._take_refusal()
        self.process.sample(self.roots())
        if self._open:
            self._open.end()
            self._sample_device(self._open.name)
        if not self._serving.test_has_returned:
            self._note_places()
            if not self.facts.raised:
                self.host_log.end_work()
        self._tracing.want(self, None)
        self.work_has_ended = True

    @contextlib.contextmanager
    def _after_the_work(self, what_failed: str) -> Iterator[None]:
        """Ends the tests' work, and keeps what happens inside out of its figures."""
        aside = contextlib.ExitStack()
        with self.measuring(what_failed), self._lock:
            if self._open and self._open.name == "requests" and not self.work_has_ended:
                self._open.explain_what_stayed(self.roots)
            for log in self._serving.series():
                aside.enter_context(log.set_aside())
            self._end_work()
        try:
            yield
        finally:
            with self.measuring(what_failed), self._lock:
                aside.close()

    @contextlib.contextmanager
    def workload(self) -> Iterator[tuple[StepLog, RequestLog]]:
        """Gives logs of their own to requests that follow the tests' last."""
        with self._after_the_work("could not end the tests' requests"):
            before = set(self.account.blocks())
            self.process.begin_workload()
            self.host_log.begin_work()
            steps = StepLog(self.account, self._tracing, self._start_up.last_serial, self.roots)
            try:
                yield steps, self._new_log(HostShare(self.meter), in_rounds=True)
            finally:
                steps.trace(False)
                self.account.take_refused()  # the step has it
                self._made_by_workload = set(self.account.blocks()) - before

    def peak_so_far(self) -> int:
        """Of the phase that is open."""
        with self._lock:
            return self._so_far(self._open).peak_bytes if self._open else 0

    def idle_bytes(self) -> int:
        return self._start_up.idle_bytes()

    @contextlib.contextmanager
    def closing(self, *, collect: bool) -> Iterator[None]:
        """Put this around what frees the instance."""
        if self.closed:
            yield
            return
        with self._after_the_work("could not measure the close"):
            self.closed = self._active = True
            self.on_change(True)  # the process may be killed before the close is over
            with self.measuring("could not measure the close"):
                self.host_log.begin_close()
            try:
                yield
            finally:
                if collect:
                    with self.measuring("could not measure the close"), self._lock:
                        self._collect()
                        self.host_log.end_close()

    def ask(self, command: Command) -> Reading:
        with self._lock:
            with self.measuring(f"could not {command} the figures"):
                if command in ("pause", "resume"):
                    self._pause(command == "pause")
                elif command != "peek":
                    self._active |= not self._is_over and self.process.sample(self.roots())
                    if self._active:
                        self._after_test(final=command != "after_test")
            starting = self._open.name if self._open and self._serving.requests is None else None
            reading = Reading(
                self.tag.engine_id,
                self._profile(),
                self._active,
                self.closed,
                None if self.closed else starting,
                self.own_process,
            )
            if command in ("take", "discard"):
                self._next_test(judged=command == "take")
            return reading

    def _begin(self, name: PhaseName) -> None:
        with self._lock:
            self._active = True
            if self.backend.computes_on_cpu:
                self.context[THREADS] = str(thread_limit.apply())
            self._start_up.begin(name)
            self._open = OpenPhase(
                name, self.account, since_last=self.has_threads, places=self._places
            )
            self.layers.begin(name)
            if name != "init" or self.spec.is_virtual:
                self._tracing.want(self, 1 if name in ("init", "load") else LARGE)

    def _end_phase(self) -> None:
        with self._lock:
            self._take_refusal()
            ended, self._open = self._open, None
            assert ended is not None
            self._snapshots.save_first(ended.name, self.facts.name, self.facts.rank)
            self.layers.end_passes()
            ended.end()
            ended.note_places({})
            phase = self._so_far(ended)
            self._start_up.add(phase, self.roots())
            self._device.occupancy.sample(ended.name, phase.peak_bytes - phase.end_bytes)
            self.process.end_start_up_phase()
            self._sample_device(ended.name)
            self._device.end_start_up_phase()
            self._start_up.last_serial = self.account.serial()

    def _note_places(self) -> None:
        with self.measuring("could not find what the instance holds"):
            if self._open:
                self._open.note_places(self.roots())
            self._places.describe(self.roots())

    def _sample_device(self, phase: PhaseName) -> None:
        apart = self.outside_torch_in_graphs + self.mapped_kv_cache()
        self._device.sample(phase, apart, self.roots)
        self._summary.notes.update(dict.fromkeys(self.meter.take_notes()))

    def _pause(self, paused: bool) -> None:
        if paused != self.paused and not self._is_over:
            self.paused = paused
            self._tracing.want(self, None if paused else LARGE)
            if paused:
                self.layers.untrack()
            else:
                self.layers.track(self.layers.models)

    def _after_test(self, *, final: bool) -> None:
        is_starting = self._open and not self._serving.requests
        self._take_refusal()
        if not (self._is_over or self._serving.test_has_returned or self._nested or is_starting):
            self._note_places()
            self.host_log.end_work()
        if self._serving.series() and not self._serving.test_has_returned:
            self._serving.test_has_returned = True
            for log in self._serving.series():
                log.after_test()
            if self._open and not self._is_over:
                self.layers.end_passes()
                self._open.explain_what_stayed(self.roots)
                self._sample_device("requests")
        if final and self.closed and self.facts.engine == "watch":
            holders = {**link.test_objects(), **self.roots()}
            self.facts.teardown = left_outside(holders, self.account)
        elif final and self.closed and not self.facts.raised:
            self._collect()
            if self.is_unreferenced():
                self.facts.teardown = left_after_close(
                    self.account,
                    self.process_caches(),
                    self._made_by_workload,
                    last_of_start_up=self._start_up.last_serial,
                    shares_process=self.facts.shares_process,
                )
                self.host_log.note_closed()

    def _collect(self) -> None:
        if self.account.usage().requested:
            gc.unfreeze()  # a running vLLM has frozen every object, this instance's too
            gc.collect()

    def _next_test(self, *, judged: bool) -> None:
        self._active = self._serving.test_has_returned = self._serving.has_input = False
        if self.closed:
            self.account.close()
            self.process.close()
            self.roots, self.caches = dict, tuple
            for log in self._serving.series():
                log.drop_references()
            return
        if self._serving.requests:
            self._open = None
            self.layers.begin("requests")
        self._serving = ServingLog(HostShare(self.meter))
        self.facts.first_test &= not judged
        self.facts.sleep, self.facts.indirect_work = None, False
        self._device.next_test()
        self.process.next_test()
        self.host_log.next_test(judged=judged)
        self.context.pop("input", None)

    def _profile(self) -> Profile:
        phases = [*self._start_up.phases, *self._serving.nested_phases(self.layers.base_bytes)]
        if self._nested:  # to read the peak now would take it from the nested phase
            phases += [self._interrupted] if self._interrupted else []
        elif self._open:
            with self.measuring("could not read the peak"):
                phases.append(self._so_far(self._open))
        errors, wanted, found = list(self._errors), self.meter.tensor_device_type, self._model_is_on
        if found not in (None, wanted) and not any(p.peak_bytes for p in phases):
            errors.append(
                f"{OFF_DEVICE} {found}, but this run measures {wanted}; "
                f'move it with .to("{wanted}"), or choose another --memprofile-device'
            )
        self.facts.workspaces = self.backend.workspaces()
        return self._summary.profile(self.facts, phases, self._serving, errors)
