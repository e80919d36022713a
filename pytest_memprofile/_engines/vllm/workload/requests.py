"""Builds a plan's requests with vLLM's own front end, so that only what it accepts is sent."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from vllm.lora.request import LoRARequest
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.tasks import POOLING_TASKS
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.engine.llm_engine import LLMEngine

from pytest_memprofile._engines.vllm import releases
from pytest_memprofile._engines.vllm.workload.adapters import Adapters
from pytest_memprofile._engines.vllm.workload.media import MediaInputs
from pytest_memprofile._engines.vllm.workload.scenarios import FILLER, Limits, Plan, Prompts
from pytest_memprofile._probe.layers import summarise

_PREFIX = "memprofile"
_MOST_ADAPTER_FILES = 8


class _Client:
    """Stands where a front end has its client, and keeps the requests for the caller to send."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self.sent: list[Any] = []
        self.add_request = self.sent.append

    def __getattr__(self, name: str) -> Any:
        return getattr(self._core, name)


class FrontEnd:
    def __init__(self, core: Any, left_out: dict[str, str]) -> None:
        self._core, self._left_out, self._client = core, left_out, _Client(core)
        self._config = config = _without_processor_cache(core.vllm_config)
        with mock.patch.object(EngineCoreClient, "make_client", return_value=self._client):
            self._engine = LLMEngine(
                config, type(core.model_executor), False, multiprocess_mode=True
            )
        self.adapters = Adapters(core)
        self._tasks = tuple(core.get_supported_tasks())
        self._serials = itertools.count()
        self._media = MediaInputs(config, self._engine.renderer, left_out)
        self._takes: dict[str, bool] = {}  # by option

    def limits(self) -> Limits:
        config, scheduler = self._config, self._core.scheduler
        model, speculative, lora = (
            config.model_config,
            config.speculative_config,
            config.lora_config,
        )
        pooling = [task for task in self._tasks if task in POOLING_TASKS]
        if "plugin" in pooling:
            self._left_out["the pooling task plugin"] = "only its plugin knows its inputs"
        cache = scheduler.kv_cache_config
        return Limits(
            step_tokens=scheduler.max_num_scheduled_tokens,
            sequences=scheduler.max_num_running_reqs,
            context=model.max_model_len,
            kv_cache_tokens=releases.kv_cache_tokens(config, cache, cache.num_blocks),
            logprobs=model.get_vocab_size() if model.max_logprobs < 0 else model.max_logprobs,
            draft_tokens=speculative.num_speculative_tokens if speculative else 0,
            adapters=lora.max_loras if lora else 0,
            cached_adapters=min(lora.max_cpu_loras, _MOST_ADAPTER_FILES) if lora else 0,
            pooling_tasks=tuple(sorted(set(pooling) - {"plugin"}))
            if model.runner_type == "pooling"
            else (),
            media=self._media.sizes,
            takes_embeddings=model.enable_prompt_embeds,
            is_chunked=config.scheduler_config.enable_chunked_prefill,
            prefix_block=scheduler.block_size
            if config.cache_config.enable_prefix_caching
            else None,
        )

    def accepted(self, plan: Plan) -> Plan:
        """Without the options that this engine refuses."""

        def of(prompts: Prompts) -> Prompts:
            taken = {n: v for n, v in prompts.options.items() if self._is_taken(prompts, n)}
            return replace(prompts, options=taken)

        return replace(plan, prompts=tuple(map(of, plan.prompts)))

    def requests(self, plan: Plan) -> Iterator[tuple[Any, Prompts]]:
        for prompts in plan.prompts:
            made = self._added(prompts) if plan.through_front_end else self._checked(prompts)
            yield from ((request, prompts) for request in made)

    def receive(self, outputs: Any) -> None:
        for batch in (outputs or {}).values():
            self._engine.output_processor.process_outputs(batch.outputs)

    def abort(self, request_ids: list[str]) -> None:
        self._engine.output_processor.abort_requests(request_ids, True)  # by their internal ids
        self._core.abort_requests(request_ids)

    def close(self) -> None:
        self._engine.renderer.shutdown()
        self.adapters.close()

    def _added(self, prompts: Prompts) -> list[Any]:
        # A copy, as each request's media would be, so that to keep them costs memory.
        prompt = copy.deepcopy(self._prompt(prompts)) if prompts.media else self._prompt(prompts)
        self._engine.add_request(self._new_id(), prompt, _parameters(prompts))
        sent, self._client.sent[:] = list(self._client.sent), []
        return sent

    def _checked(self, prompts: Prompts) -> Iterator[Any]:
        first = None
        for number in range(prompts.count):
            lora = None
            if prompts.adapters:
                lora = self.adapters.request(number % prompts.adapters, prompts.adapters_on_disk)
            # Checking a long prompt, or a schema, for each of hundreds would take seconds.
            if first is None or prompts.media:
                first = self._processed(prompts, lora)
            request = copy.copy(first)
            request.request_id = request.external_req_id = self._new_id()
            request.cache_salt, request.lora_request = request.request_id, lora
            yield request

    def _new_id(self) -> str:
        return f"{_PREFIX}-{next(self._serials)}"

    def _is_taken(self, prompts: Prompts, name: str) -> bool:
        if name not in self._takes:
            alone = replace(prompts, options={name: prompts.options[name]})
            try:
                self._processed(alone, None)
                self._takes[name] = True
            except Exception as error:
                self._takes[name] = False
                is_refusal = isinstance(error, ValueError) or "Validation" in type(error).__name__
                if not is_refusal and name in SamplingParams.__struct_fields__:
                    self._left_out[name] = summarise(error)
        return self._takes[name]

    def _processed(self, prompts: Prompts, lora: LoRARequest | None) -> Any:
        name, prompt = self._new_id(), self._prompt(prompts)
        params = _parameters(prompts)
        return self._engine.input_processor.process_inputs(
            name, prompt, params, supported_tasks=self._tasks, lora_request=lora
        )

    def _prompt(self, prompts: Prompts) -> dict[str, Any]:
        model = self._config.model_config
        if prompts.media:
            return self._media.prompt(prompts.media, self._new_id())
        if prompts.as_embeddings:
            shape = prompts.tokens, model.get_inputs_embeds_size()
            return {"type": "embeds", "prompt_embeds": torch.zeros(shape, dtype=model.dtype)}
        first = next(self._serials) % model.get_vocab_size()
        text = {"type": "token", "prompt_token_ids": [first] + [FILLER] * (prompts.tokens - 1)}
        return self._media.with_encoder_input(text, self._new_id())


def _parameters(prompts: Prompts) -> SamplingParams | PoolingParams:
    if prompts.task:
        return PoolingParams(task=prompts.task)
    options = copy.deepcopy(prompts.options)
    if schema := options.get("structured_outputs"):
        options["structured_outputs"] = StructuredOutputsParams(json=schema)
    return SamplingParams(max_tokens=prompts.answer, ignore_eos=True, **options)


def _without_processor_cache(config: Any) -> Any:
    """The engine's own front end has that cache, which may be shared memory."""
    config = copy.copy(config)
    config.model_config = model = copy.copy(config.model_config)
    if model.multimodal_config is not None:
        model.multimodal_config = copy.copy(model.multimodal_config)
        model.multimodal_config.mm_processor_cache_gb = 0
    return config
