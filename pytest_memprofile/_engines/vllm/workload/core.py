"""Sends the workload to an idle engine core, and steps it."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from pytest_memprofile._data.profile import Reach, Scenario, Workload
from pytest_memprofile._data.steps import EVERY_LIMIT, THE_REST
from pytest_memprofile._engines.vllm import dying, one_rank, routing, serving
from pytest_memprofile._engines.vllm.estimate.failures import is_out_of_memory
from pytest_memprofile._engines.vllm.probe import WorkerProbe, probe_of_worker
from pytest_memprofile._engines.vllm.workload import reuse, scenarios
from pytest_memprofile._engines.vllm.workload.requests import FrontEnd
from pytest_memprofile._engines.vllm.workload.scenarios import LEAK_ROUNDS, Limits, Plan
from pytest_memprofile._probe.growth import Holders
from pytest_memprofile._probe.host_memory import HostShare
from pytest_memprofile._probe.interception import around_method
from pytest_memprofile._probe.layers import summarise
from pytest_memprofile._probe.requests import RequestLog
from pytest_memprofile._simulation import refusals

_GRAMMAR_CACHE = "xgrammar's cache of compiled grammars"
_MOST_EMPTY_STEPS = 8  # in a row; a queue of batches makes a few


def take_to_limits(core: Any, obstacle: str | None = None) -> None:
    """The workers report the result. It never raises, since the engine is on its way out."""
    # A dead worker has reported what it can.
    with _unheard(), dying.at_limits(), contextlib.suppress(Exception):
        try:
            if not (obstacle := obstacle or _obstacle(core)):
                _Run(core).run()
        except Exception as error:
            obstacle = summarise(error)
        if obstacle:
            core.collective_rpc(_give_up, args=(obstacle,))


def _obstacle(core: Any) -> str | None:
    config = core.vllm_config
    connector = config.kv_transfer_config
    has_peers = connector and not hasattr(connector, "memprofile_assumption")
    if has_peers or getattr(config, "ec_transfer_config", None):
        return "its connector would pass the requests' caches on to its peers"
    parallel = config.parallel_config
    if parallel.pipeline_parallel_size > 1 and one_rank.is_alone(parallel):
        return "each pipeline stage was started alone; `memprofile.vllm` runs them together"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        return "its ranks were launched apart, and need not end together"
    return None


def _give_up(worker: Any, reason: str) -> None:
    probe_of_worker(worker).leave_workload_out(reason)


def _in_worker(worker: Any, method: str, *args: Any) -> Any:
    return probe_of_worker(worker).in_workload(method, *args)


@contextlib.contextmanager
def _unheard() -> Iterator[None]:
    """A test may read the engine's log."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with refusals.diverted([]):
            yield
    finally:
        logging.disable(level)


class _Run:
    def __init__(self, core: Any) -> None:
        self._core, self._scheduler = core, core.scheduler
        self._probe = serving.end_following(core)
        self._left_out: dict[str, str] = {}
        self._result = Workload(engine_id="", state="run", left_out=self._left_out)
        self._reached = Counter[str]()
        self._replicas = getattr(core, "dp_group", None)  # which step together
        self._has_raised = self._has_scheduled = False
        self._free_blocks = 0
        self._front_end: FrontEnd | None = None

    def run(self) -> None:
        began = time.monotonic()
        try:
            self._make_idle()
            same = reuse.describe_config(self._core.vllm_config), self._result.idle_kv_blocks
            if not self._any_replica(not all(self._tell("can_reuse", repr(same)))):
                self._tell("reuse")
                return
            self._front_end = FrontEnd(self._core, self._left_out)
            with contextlib.closing(self._front_end):
                self._exercise(self._front_end)
        except Exception as error:
            self._left_out[THE_REST if self._reached else EVERY_LIMIT] = summarise(error)
        if not isinstance(self._probe, WorkerProbe):
            self._result = replace(self._result, host=self._probe.host_at_limits())
        self._tell("finish", replace(self._result, seconds=time.monotonic() - began))

    def _make_idle(self) -> None:
        core = self._core
        self._tell("begin")
        if core.is_sleeping():
            try:
                core.wake_up()
            except Exception as error:
                raise RuntimeError(f"it was left asleep, and cannot wake ({error})") from error
        self._abort_all()  # nobody is left to read their answers
        self._free_blocks = self._pool.get_num_free_blocks()
        self._note_idle_blocks("")
        core.reset_prefix_cache()
        core.reset_encoder_cache()
        # Or how soon a grammar is ready would decide which requests share a step.
        core.structured_output_manager._use_async_grammar_compilation = False
        core.mm_receiver_cache = None  # which mirrors the cache of the engine's own front end

    def _exercise(self, front_end: FrontEnd) -> None:
        limits = front_end.limits()
        undo = around_method(self._scheduler, "schedule", self._note_reach)
        try:
            if limits.adapters:
                self._fill_adapter_slots()
            self._serve(scenarios.first_plan(limits))
            for plan in scenarios.plans(limits):
                self._scenario(front_end.accepted(plan))
            self._skew_routing(front_end, limits)
            self._tell("note_kept")
            self._distinct_requests(front_end, limits)
            if self._core.vllm_config.model_config.enable_sleep_mode:
                self._sleep(limits)
            self._note_shortfalls(limits)
        finally:
            undo()
            self._result = replace(self._result, reach=tuple(self._reach(limits)))

    def _skew_routing(self, front_end: FrontEnd, limits: Limits) -> None:
        parallel = self._core.vllm_config.parallel_config
        if one_rank.is_alone(parallel):
            if routing.has_chosen:
                self._scenario(front_end.accepted(scenarios.skewed_plan(limits)))
        elif parallel.enable_expert_parallel and parallel.world_size_across_dp > 1:
            why = "if one rank ran out of memory, the others would wait for it for ever"
            self._left_out["skewed routing"] = why

    def _scenario(self, plan: Plan) -> None:
        scenario = Scenario(plan.name, scenarios.as_code(plan))
        self._tell("begin_scenario")
        try:
            with routing.skewed(plan.is_skewed):
                self._serve(plan)
        except Exception as error:
            lacks = is_out_of_memory(error)
            scenario = replace(scenario, raised=summarise(error), out_of_memory=lacks)
        if scenario.raised:  # by now the error has let go of its frames' tensors
            self._recover()
        self._core.reset_encoder_cache()
        self._tell("end_scenario", scenario)
        self._note_idle_blocks(plan.name)

    def _serve(self, plan: Plan) -> None:
        front_end = self._front_end
        requests: list[Any] = []
        aborted: list[Any] = []
        assert front_end is not None
        for message, prompts in front_end.requests(plan):
            if prompts.is_late:
                self._step_until(lambda: self._has_scheduled)
            request, _ = self._core.preprocess_add_request(message)
            self._skip_to(request, prompts.computed)
            self._scheduler.add_request(request)
            (aborted if prompts.is_aborted else requests).append(request)
        if aborted:
            self._step_until(lambda: bool(aborted[0].num_computed_tokens))
            front_end.abort([each.request_id for each in aborted])
        # One step of decode is enough, though drafts need room for more.
        self._step_until(lambda: all(r.is_finished() or r.num_output_tokens > 1 for r in requests))
        front_end.abort([each.request_id for each in requests if not each.is_finished()])
        self._step_until(lambda: False)

    def _skip_to(self, request: Any, computed: int) -> None:
        """As a hit in the prefix cache would, which gives no blocks to what a window has left."""
        request.num_computed_tokens = computed
        for manager in self._scheduler.kv_cache_manager.coordinator.single_type_managers:
            is_state = isinstance(manager, MambaManager)  # which does so itself
            left = 0 if is_state else manager.get_num_skipped_tokens(computed)
            if blocks := left // manager.block_size:
                manager.req_to_blocks[request.request_id] += [self._pool.null_block] * blocks

    def _step_until(self, is_over: Callable[[], bool]) -> None:
        core, empty_steps, self._has_scheduled = self._core, 0, False
        while True:
            has_work = (self._scheduler.has_requests() or core.batch_queue) and not is_over()
            if not self._any_replica(bool(has_work)):
                return
            outputs, executed = core.step_fn()
            core.post_step(executed)
            if self._front_end:
                self._front_end.receive(outputs)
            if self._replicas and not executed:
                core.execute_dummy_batch()
            empty_steps = 0 if executed or not has_work else empty_steps + 1
            if empty_steps > _MOST_EMPTY_STEPS:
                raise RuntimeError("the scheduler runs none of the requests that it has accepted")

    def _any_replica(self, answer: bool) -> bool:
        if self._replicas is None:
            return answer
        parallel = self._core.vllm_config.parallel_config
        return bool(parallel.has_unfinished_dp(self._replicas, answer))

    def _recover(self) -> None:
        core, self._has_raised = self._core, True
        if core.batch_queue:
            core.batch_queue.clear()
        core.deferred_step = None
        self._abort_all()

    def _abort_all(self) -> None:
        self._core.abort_requests(list(self._scheduler.requests))
        self._step_until(lambda: False)

    def _distinct_requests(self, front_end: FrontEnd, limits: Limits) -> None:
        parts, log = self._probe.parts, None
        if not isinstance(self._probe, WorkerProbe):  # else the worker's log has the scheduler too
            log = RequestLog(HostShare(), Holders(parts.roots, parts.caches), in_rounds=True)
        unbounded = [each for each in parts.grammar_compilers() if each.cache_limit_bytes < 0]
        before = sum(each.get_cache_size_bytes() for each in unbounded)
        for number in range(LEAK_ROUNDS):
            plan = front_end.accepted(
                scenarios.leak_round(limits, number, scores=not self._has_raised)
            )
            self._tell("arrive", len(plan.prompts))
            if log:
                log.arrive(len(plan.prompts))
            self._serve(plan)
            self._core.reset_encoder_cache()
            self._core.reset_prefix_cache()  # its hashes grow until every block has one
        self._tell("end_distinct_requests")
        if log:
            log.after_test()
        gained = (sum(each.get_cache_size_bytes() for each in unbounded) - before) // LEAK_ROUNDS
        caches = {_GRAMMAR_CACHE: gained} if gained else {}
        self._result = replace(
            self._result, requests=log.summary(0) if log else None, unbounded_caches=caches
        )
        self._note_idle_blocks("distinct requests")

    def _fill_adapter_slots(self) -> None:
        self._tell("begin_scenario")
        self._tell("fill_adapter_slots")
        code = "llm.llm_engine.add_lora(adapter)  # max_loras times, each of the highest rank"
        self._tell("end_scenario", Scenario("empty LoRA slots", code))

    def _sleep(self, limits: Limits) -> None:
        """Level 2 would give back no more of the device, and would lose the weights."""
        self._tell("begin_scenario")
        self._core.sleep(1)
        self._core.wake_up()
        self._serve(scenarios.first_plan(limits))
        code = 'llm.sleep(1)\nllm.wake_up()\nllm.generate("Hello")'
        self._tell("end_scenario", Scenario("sleep and wake", code))

    @property
    def _pool(self) -> Any:
        return self._scheduler.kv_cache_manager.block_pool

    def _note_idle_blocks(self, after: str) -> None:
        if self._has_raised:  # a step that was cut short may not have given its blocks back
            return
        referenced = sum(block.ref_cnt > 0 and not block.is_null for block in self._pool.blocks)
        used = max(referenced, self._free_blocks - self._pool.get_num_free_blocks())
        first = self._result.idle_kv_blocks_after if self._result.idle_kv_blocks else after
        self._result = replace(self._result, idle_kv_blocks=used, idle_kv_blocks_after=first)

    def _note_reach(self, schedule: Any, args: Any, kwargs: Any) -> Any:
        step = schedule(*args, **kwargs)
        requests = [self._scheduler.requests[name] for name in step.num_scheduled_tokens]
        self._has_scheduled |= bool(requests)
        self._reached |= Counter(
            tokens=step.total_num_scheduled_tokens,
            sequences=len(requests),
            cached=sum(request.num_computed_tokens for request in requests),
            # The token that this step samples is the last that the context has room for.
            context=max(
                (r.num_computed_tokens + bool(r.sampling_params) for r in requests), default=0
            ),
            drafts=max(map(len, step.scheduled_spec_decode_tokens.values()), default=0),
            adapters=len({r.lora_request.lora_int_id for r in requests if r.lora_request}),
        )
        return step

    def _note_shortfalls(self, limits: Limits) -> None:
        if not (limits.is_chunked or limits.pooling_tasks):
            why = "without chunked prefill, each prompt would take a step of its own"
            self._left_out["many long contexts"] = why
        if not limits.is_chunked and limits.step_tokens < limits.context:
            why = "without chunked prefill, vLLM accepts them and never runs them"
            self._left_out[f"prompts of over {limits.step_tokens:,} tokens"] = why
        if self._reached["sequences"] < limits.sequences:
            why = "its KV cache or its encoder's budget admitted fewer at once"
            self._left_out[f"all {limits.sequences:,} sequences"] = why

    def _reach(self, limits: Limits) -> Iterator[Reach]:
        for what, name, limit in (
            ("tokens in a step", "tokens", limits.step_tokens),
            ("sequences", "sequences", limits.sequences),
            ("tokens of context", "context", limits.context),
            ("tokens of KV cache", "cached", limits.kv_cache_tokens),
            ("draft tokens", "drafts", limits.draft_tokens),
            ("adapters", "adapters", limits.adapters),
        ):
            if limit:
                yield Reach(what, min(self._reached[name], limit), limit)

    def _tell(self, method: str, *args: Any) -> list[Any]:
        return list(self._core.collective_rpc(_in_worker, args=(method, *args)))
