"""A worker's part in the workload: it measures the steps that the engine core sends it."""

import contextlib
import gc
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pytest_memprofile._data.faults import AT_LIMITS
from pytest_memprofile._data.places import IDLE, OTHER, Sizes
from pytest_memprofile._data.profile import Scenario, StepKind, Workload
from pytest_memprofile._data.sizes import parse_size
from pytest_memprofile._data.steps import THE_REST
from pytest_memprofile._engines.vllm import caches, releases
from pytest_memprofile._engines.vllm.workload import reuse
from pytest_memprofile._probe.interception import around_method
from pytest_memprofile._probe.recorder import Recorder
from pytest_memprofile._simulation import refusals

Method = Callable[..., Any]

_ASKED_FOR = re.compile(r"[Tt]ried to allocate ([\d.]+ ?[KMG]iB)")


class WorkerSide:
    def __init__(self, recorder: Recorder, worker: Any) -> None:
        self._recorder, self._worker = recorder, worker
        self._undo = contextlib.ExitStack()
        self._steps, self._requests = self._undo.enter_context(recorder.workload())
        self._refusals: list[str] = []
        self._undo.enter_context(refusals.diverted(self._refusals))
        self._is_stepping = False
        self._outside_before = recorder.mapped_beside_kv_cache()
        self._shared: reuse.Shared | None = None
        self._reusable: Workload | None = None
        self._update(state="run", left_out={THE_REST: "the engine ended during the workload"})
        for owner, name, kind in releases.parts_of_a_step(worker):
            self._undo.callback(around_method(owner, name, partial(self.run, kind)))

    def run(self, kind: StepKind | None, method: Method, args: Any, kwargs: Any) -> Any:
        with self._recorder.charged():
            if not (kind and self._is_stepping):
                return method(*args, **kwargs)
            with self._steps.step(kind, _refused_bytes):
                return method(*args, **kwargs)

    def can_reuse(self, of_core: str) -> bool:
        kept = sum(self._kept().values())
        account, profile = self._recorder.account, self._recorder.ask("peek").profile
        used = self._recorder.meter.device_used_bytes(account.device.index)
        held = kept, used - account.usage().on_device  # its neighbours' decides what is refused
        self._shared = reuse.Shared(reuse.key(of_core, profile, held, self._worker))
        self._reusable = self._shared.load()
        return self._reusable is not None

    def reuse(self) -> None:
        stored, own = self._reusable, self._workload
        assert stored is not None
        self._recorder.facts.workload = replace(stored, engine_id=own.engine_id, state="reused")
        self._close()

    def fill_adapter_slots(self) -> None:
        from pytest_memprofile._engines.vllm.workload.adapters import fill_slots  # imports vLLM

        self.run("adapters", fill_slots, (self._worker,), {})

    def begin_scenario(self) -> None:
        self._steps.trace(True)
        self._steps.begin_scenario()
        self._is_stepping = True

    def end_scenario(self, scenario: Scenario) -> None:
        self._is_stepping = False
        if scenario.raised:  # a future may hold the error in a cycle, with its frames' tensors
            gc.collect()
        steps = self._steps.end_scenario(self._recorder.mapped_kv_cache())
        raised, self._refusals[:] = next(iter(self._refusals), scenario.raised), []
        measured = replace(scenario, steps=steps, raised=raised)
        scenarios = (*self._workload.scenarios, measured)
        self._update(scenarios=scenarios, places=self._steps.places)

    def note_kept(self) -> None:
        recorder = self._recorder
        kept = self._kept()
        if max(kept.values(), default=0) > reuse.ALIKE_BYTES:
            self._steps.describe_kept()
        outside = recorder.mapped_beside_kv_cache() - self._outside_before
        self._update(kept=kept, outside_torch_bytes=max(outside, 0), places=self._steps.places)

    def arrive(self, count: int) -> None:
        self._steps.trace(False)
        with self._recorder.charged():
            self._requests.arrive(count)

    def end_distinct_requests(self) -> None:
        self._requests.after_test()
        self._update(requests=self._requests.summary(0))

    def sleep(self, method: Method, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        used = partial(recorder.meter.device_used_bytes, recorder.account.device.index)
        before, own = used(), recorder.account.usage().on_device
        result = self.run(None, method, args, kwargs)
        left = max(own - (before - used()), 0)
        usage = recorder.account.usage()
        idle = min(max((usage.reserved or 0) - usage.allocated - usage.idle_in_pools, 0), left)
        self._update(asleep={IDLE: idle, OTHER: left - idle})
        return result

    def finish(self, of_core: Workload) -> None:
        """The core knows the scheduler's side of it."""
        own, requests = self._workload, self._workload.requests
        if requests and of_core.requests and self._worker.rank == 0:
            requests = replace(requests, processes={"scheduler": of_core.requests})
        between_steps, places = self._recorder.process.during_workload()
        self._recorder.facts.workload = whole = replace(
            of_core,
            engine_id=own.engine_id,
            scenarios=own.scenarios,
            kept=own.kept,
            outside_torch_bytes=own.outside_torch_bytes,
            between_steps=between_steps,
            asleep=own.asleep,
            host=self._recorder.host_log.end_other_work(AT_LIMITS)
            | ({} if self._worker.rank else of_core.host),
            requests=requests,
            places=places | own.places,
        )
        if self._worker.rank:  # or each rank would fail for the one scheduler
            self._update(idle_kv_blocks=None, unbounded_caches={})
        if self._shared and whole.scenarios:
            self._shared.store(self._workload)
        self._close()

    @property
    def _workload(self) -> Workload:
        assert self._recorder.facts.workload is not None
        return self._recorder.facts.workload

    def _kept(self) -> Sizes:
        return self._steps.kept(self._recorder.idle_bytes(), caches.shared_by_engines())

    def _update(self, **changes: Any) -> None:
        self._recorder.facts.workload = replace(self._workload, **changes)

    def _close(self) -> None:
        self._undo.close()
        self._recorder.on_change(True)


def _refused_bytes(error: Exception) -> int:
    asked = _ASKED_FOR.search(str(error))
    return parse_size(asked[1]) if asked else 0


def kind_of_step(scheduled: Any) -> StepKind | None:
    """None for a step that only tells the worker which requests have finished."""
    if not scheduled.total_num_scheduled_tokens:
        return None
    decoding = sum(map(bool, scheduled.scheduled_cached_reqs.num_output_tokens))
    if decoding == len(scheduled.num_scheduled_tokens):
        return "decode"
    return "mixed" if decoding else "prefill"
