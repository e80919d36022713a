"""Measures one vLLM worker, from around its methods. It changes nothing that the engine sees."""

import math
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from pytest_memprofile._data.messages import CLAIM_VARIABLE, Claim, Command, Reading
from pytest_memprofile._data.names import short_model_name
from pytest_memprofile._data.profile import Phase, PhaseName, Sizing, Sleep
from pytest_memprofile._data.sizes import MiB
from pytest_memprofile._devices.spec import spec_from_environment
from pytest_memprofile._engines.vllm import releases
from pytest_memprofile._engines.vllm.first_snapshot import FirstSnapshot
from pytest_memprofile._engines.vllm.start_lock import StartLock
from pytest_memprofile._engines.vllm.weights import require_weights
from pytest_memprofile._probe.interception import around_method
from pytest_memprofile._probe.recorder import Recorder
from pytest_memprofile._probe.retention import explain_blocks
from pytest_memprofile._probe.versions import library_versions
from pytest_memprofile._processes import link

Method = Callable[..., Any]

# The probes of this process's engines that have not shut down, by engine id.
live_probes: weakref.WeakValueDictionary[str, "WorkerProbe"] = weakref.WeakValueDictionary()


class WorkerProbe:
    """Holds its worker weakly, so that an engine is freed just when it would be without us."""

    def __init__(self, worker: Any) -> None:
        for name in releases.REQUIRED_METHODS:
            getattr(worker, name)
        spec, config = spec_from_environment(), worker.vllm_config
        assert spec is not None
        claimed = os.environ.get(CLAIM_VARIABLE)
        if claimed:
            claim = msgspec.json.decode(claimed, type=Claim)
        else:
            claim = Claim(str(config.instance_id), short_model_name(config.model_config.model))

        self._worker = weakref.ref(worker)
        self._start_lock = StartLock()
        self._others_before = 0
        self._first_snapshot = FirstSnapshot()
        self._unscaled: int | None = None
        self.recorder = recorder = Recorder(spec, claim, "vllm")
        recorder.facts.update(
            rank=worker.rank,
            observed=not claimed,
            fraction=releases.memory_fraction(config),
            stated_kv_cache_bytes=releases.stated_kv_cache_bytes(worker),
        )
        recorder.context.update(releases.input_sizes(config))
        recorder.own_process = releases.is_engine_process()
        recorder.roots = self._roots
        if not claimed:  # the test may hold on to an engine that it has shut down
            recorder.is_let_go = lambda: self._worker() is None
        self._leads = releases.leads_start_up(worker)
        self._intercept(worker)
        live_probes[claim.engine_id] = self

    def ask(self, command: Command) -> Reading:
        if self._worker() is None and not self.recorder.closed:  # dropped without a shutdown
            self.recorder.closed = True
        reading = self.recorder.ask(command)
        if command in ("take", "discard") and not reading.starting:
            self._start_lock.release()  # the engine may have given up between two phases
        return reading

    def _intercept(self, worker: Any) -> None:
        for name, phase in releases.PHASE_METHODS.items():
            around_method(worker, name, partial(self._phase, phase))
        around_method(worker, "execute_model", self._step)
        around_method(worker, "shutdown", self._shutdown)
        if hasattr(worker, releases.KV_BUDGET_SCALING):
            around_method(worker, releases.KV_BUDGET_SCALING, self._note_unscaled)
        if hasattr(worker, "sleep"):
            around_method(worker, "sleep", self._sleep)
        for name in releases.OTHER_WORK:
            if hasattr(worker, name):
                around_method(worker, name, partial(self.recorder.call, arriving=0))

    def _roots(self) -> dict[str, object]:
        return {**self.recorder.layers.models, "worker": self._worker()}

    def _phase(self, name: PhaseName, method: Method, args: Any, kwargs: Any) -> Any:
        recorder, result = self.recorder, None
        if name == "init" and self._leads and not self._start_lock.acquire():
            recorder.note("it started while another engine was still starting")
        try:
            if name == "init":
                return self._init_device(method, args, kwargs)
            with recorder.phase(name):
                result = method(*args, **kwargs)
            return result
        finally:
            with recorder.measuring(f"the probe does not recognise this worker after {name}"):
                self._after(name, result, (*args, *kwargs.values()))
            recorder.on_change(True)
            if name == "warm_up" or "raised" in recorder.facts:
                self._start_lock.release()

    def _init_device(self, method: Method, args: Any, kwargs: Any) -> Any:
        # Nothing is said to the gate yet: a report names the device, which the worker now chooses.
        recorder = self.recorder
        try:
            with recorder.phase("init"):
                try:
                    with self._first_snapshot.watching():
                        return method(*args, **kwargs)
                finally:
                    with recorder.measuring("could not read the device"):
                        recorder.account.bind(owns_process=os.getpid() not in link.local_gate)
        finally:
            recorder.prove_meter()
            recorder.on_change = link.connect(self)

    def _after(self, name: PhaseName, result: Any, arguments: tuple[Any, ...]) -> None:
        recorder, worker = self.recorder, self._worker()
        assert worker is not None
        facts = recorder.facts
        if name == "profile_run":
            self._note_sizing(worker, result)
        elif "raised" in facts:
            return
        elif name == "init":
            facts["fraction"] = releases.memory_fraction(worker.vllm_config)
            total = recorder.account.device.total_bytes
            facts["budget_bytes"] = math.ceil(total * facts["fraction"])
            facts["driver_bytes"] = recorder.account.usage().outside_torch
            self._others_before = self._others()
        elif name == "load":
            recorder.track({"": worker.get_model()})
            if recorder.spec.kind == "virtual":
                device_type, usage = recorder.meter.tensor_device_type, recorder.account.usage()
                require_weights(worker.get_model(), device_type, usage.requested)
            engine = {c.__module__.partition(".")[0] for c in type(worker).__mro__}
            recorder.context.update(library_versions((), engine & {"vllm", "vllm_ascend"}))
            if hasattr(worker.model_runner, "capture_model"):
                around_method(worker.model_runner, "capture_model", self._capture_graphs)
        elif name == "kv_cache":
            self._note_kv_cache(worker, arguments[0])

    def _note_unscaled(self, method: Method, args: Any, kwargs: Any) -> Any:
        self._unscaled = int(next(iter((*args, *kwargs.values()))))
        return method(*args, **kwargs)

    def _last_phase(self) -> Phase:
        return self.recorder.ask("peek").profile.phases[-1]

    def _others(self) -> int:
        account = self.recorder.account
        usage = account.usage()
        return max(self.recorder.meter.device_used_bytes(account.device.index) - usage.on_device, 0)

    def _note_sizing(self, worker: Any, available: int | None) -> None:
        facts = self.recorder.facts
        if available is None:  # it raised, perhaps on seeing its own result
            available = getattr(worker, "available_kv_cache_memory_bytes", None)
        if available is None or facts["stated_kv_cache_bytes"] is not None:
            return
        left = round((self._unscaled or available) / releases.kv_cache_share(worker))
        usage = self.recorder.account.usage()
        # The allocator's idle cache is the engine's own too, whatever its arithmetic calls it.
        outside = usage.on_device - usage.requested - facts["driver_bytes"]
        outside += self._first_snapshot.gained_since
        facts["sizing"] = Sizing(
            charged_bytes=facts["budget_bytes"] - left - releases.set_aside_bytes(worker),
            own_bytes=self._last_phase().peak_bytes + outside,
            others_before_bytes=self._others_before,
            others_after_bytes=self._others(),
            engine_figures=releases.engine_figures(worker),
        )

    def _note_kv_cache(self, worker: Any, kv_cache_config: Any) -> None:
        phase, planned = self._last_phase(), releases.kv_cache_bytes(kv_cache_config)
        # What the phase took beyond the plan is not cache, and `peak` should see it.
        self.recorder.facts.update(
            kv_cache_bytes=min(max(phase.end_bytes - phase.start_bytes, 0), planned),
            kv_cache_blocks=int(kv_cache_config.num_blocks),
            kv_cache_tokens=releases.kv_cache_tokens(kv_cache_config),
        )
        if worker.vllm_config.cache_config.num_gpu_blocks_override is not None:
            self.recorder.facts["stated_kv_cache_bytes"] = planned

    def _capture_graphs(self, method: Method, args: Any, kwargs: Any) -> Any:
        recorder = self.recorder
        before = recorder.account.usage()
        result = method(*args, **kwargs)
        with recorder.measuring("could not measure the graphs"):
            after = recorder.account.usage()
            # A graph's pool stays reserved, though little of it counts as allocated.
            pools = after.idle_in_pools - before.idle_in_pools
            recorder.outside_torch_in_graphs = max(after.outside_torch - before.outside_torch, 0)
            recorder.facts["graph_bytes"] = max(pools, 0) + recorder.outside_torch_in_graphs
        return result

    def _step(self, method: Method, args: Any, kwargs: Any) -> Any:
        scheduled = args[0] if args else kwargs.get("scheduler_output")
        arriving = len(getattr(scheduled, "scheduled_new_reqs", ()))
        return self.recorder.call(method, args, kwargs, arriving=arriving)

    def _sleep(self, method: Method, args: Any, kwargs: Any) -> Any:
        recorder = self.recorder
        used = partial(recorder.meter.device_used_bytes, recorder.account.device.index)
        before = used()
        with recorder.charged():
            result = method(*args, **kwargs)
        with recorder.measuring("could not measure the sleep"):
            slept = Sleep(args[0] if args else kwargs.get("level", 1), before - used())
            blocks = recorder.account.blocks()
            awake = [block for block in blocks if not block.asleep and block.size >= MiB]
            if awake and any(block.asleep for block in blocks):
                slept = replace(slept, kept=explain_blocks(awake, self._roots()))
            worst = recorder.facts.get("sleep")
            if worst is None or slept.freed_bytes < worst.freed_bytes:
                recorder.facts["sleep"] = slept
            recorder.touch()
            recorder.on_change(True)
        return result

    def _shutdown(self, method: Method, args: Any, kwargs: Any) -> Any:
        self.forget()
        attributes = vars(self._worker())
        optional = (*releases.OTHER_WORK, "sleep", releases.KV_BUDGET_SCALING)
        for name in (*releases.REQUIRED_METHODS, *optional):
            attributes.pop(name, None)  # our wrappers make a cycle through the worker
        with self.recorder.closing(collect=False), self.recorder.charged():
            return method(*args, **kwargs)

    def forget(self) -> None:
        live_probes.pop(self.recorder.claim.engine_id, None)
        self._start_lock.release()
