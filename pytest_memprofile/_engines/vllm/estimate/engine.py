"""Starts vLLM's engine core in a dry run, and reads the answer from the gate's own Profile.

It takes the process over, so call it once in each.
"""

import dataclasses
import importlib.metadata
import importlib.util
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pytest_memprofile._data.messages import PROBE_VARIABLE
from pytest_memprofile._data.profile import Profile
from pytest_memprofile._data.sizes import TiB, format_size
from pytest_memprofile._devices.detect import with_driver
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._engines.vllm import one_rank
from pytest_memprofile._engines.vllm.estimate.answer import Estimate, Question, Rank
from pytest_memprofile._engines.vllm.releases import memory_fraction
from pytest_memprofile._engines.vllm.weightless import inspect_models_here
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._processes.probe_registry import ProbeRegistry
from pytest_memprofile._simulation.models.folder import assumptions, completed

# The engine gets its true budget on a device this large, so that a model that does not fit is
# still measured, and the answer says by how much it misses.
_OVERSIZED_BYTES = 4 * TiB

Enter = Callable[[DeviceSpec], None]  # puts this process on a virtual device


def estimate(question: Question, enter: Enter) -> Estimate:
    with tempfile.TemporaryDirectory(prefix="memprofile-") as scratch:
        model, notes = _find_model(question.model)
        if importlib.util.find_spec("vllm") is None:
            raise MemprofileError("an estimate runs vLLM; install pytest-memprofile[vllm]")
        spec = dataclasses.replace(question.device, dry_run=True, ledger=f"{scratch}/ledger")
        spec = with_driver(spec)
        enter(spec)
        os.environ[PROBE_VARIABLE] = f"{scratch}/probes"
        probes = ProbeRegistry(Path(scratch, "probes"))
        try:
            return _StartUp(question, model, spec, enter).estimate(probes, notes)
        except MemprofileError:
            raise
        except Exception as error:
            raise MemprofileError(
                f"vLLM could not start {question.model}: {_describe(error)}\n"
                "Check the model and the flags; --verbose shows vLLM's log and the traceback."
            ) from error


def _find_model(model: str) -> tuple[str, list[str]]:
    """What vLLM should load, and notes on what was assumed."""
    folder = Path(model)
    if folder.is_dir():
        notes = assumptions(folder)
        return str(completed(folder)) if notes else model, notes
    if folder.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise MemprofileError(f"{model} is not a folder; give a model's folder or its hub id")
    return model, []


def _describe(error: Exception) -> str:
    if callable(details := getattr(error, "errors", None)):  # pydantic's, which quotes every input
        return "; ".join(" ".join([*map(str, item["loc"]), item["msg"]]) for item in details())
    return f"{type(error).__name__}: {error}"


def _no_warm_up() -> Any:
    from vllm.v1.worker.worker_base import CompilationTimes

    return CompilationTimes(language_model=0.0, encoder=0.0)


def _refuse_unlike_ranks(parallel_config: Any) -> None:
    for kind in ("pipeline", "data"):
        if getattr(parallel_config, f"{kind}_parallel_size") > 1:
            raise MemprofileError(
                f"an estimate runs one rank, so it cannot model {kind} parallel; start the engine "
                "in a test, with --memprofile-dry-run"
            )


def _profile_of(probes: ProbeRegistry) -> Profile:
    readings = [reading for client in probes.clients() if (reading := client.ask("peek"))]
    if not readings:
        raise MemprofileError("vLLM did not load the probe; add memprofile to VLLM_PLUGINS")
    if errors := readings[0].profile.errors:
        raise MemprofileError(errors[0])
    return readings[0].profile


class _StartUp:
    def __init__(self, question: Question, model: str, spec: DeviceSpec, enter: Enter) -> None:
        from vllm.engine.arg_utils import EngineArgs
        from vllm.platforms import current_platform
        from vllm.usage.usage_lib import UsageContext

        if spec.is_generic:
            inspect_models_here.apply()
        self._question, self._spec, self._enter = question, spec, enter
        self._on_ascend = current_platform.device_name == "npu"
        arguments = {"model": model, **question.engine_args}
        self._graphs = not arguments.get("enforce_eager")
        usage = UsageContext.LLM_CLASS if question.offline else UsageContext.OPENAI_API_SERVER
        self._config = EngineArgs(**arguments).create_engine_config(usage)
        if self._on_ascend:
            _refuse_unlike_ranks(self._config.parallel_config)
            one_rank.configure(self._config.parallel_config)
        self._fraction = memory_fraction(self._config)
        self._budget = math.ceil(spec.total_bytes * self._fraction)
        self._worker: Any = None

    def estimate(self, probes: ProbeRegistry, notes: list[str]) -> Estimate:
        profile, refusal = self._run(probes)
        sizing = profile.sizing
        assert sizing is not None
        available, logged = sizing.available_bytes or 0, sizing.engine_figures
        if refusal and available <= 0:
            refusal = f"it needs {format_size(-available)} more than its budget before any KV cache"
        reason = self._device_too_small(profile, available) or refusal
        model, scheduler = self._config.model_config, self._config.scheduler_config
        ranks = self._config.parallel_config.tensor_parallel_size
        kv_bytes = max(available, 0)
        # The engine's own figures where it has them, since users compare them with its log.
        figures = (
            logged.get("weights", profile.weights_bytes),
            profile.activation_bytes,
            (self._on_ascend and logged.get("outside torch")) or profile.outside_torch_bytes,
            kv_bytes,
            self._tokens(profile, kv_bytes),
        )
        return Estimate(
            model=self._question.model,
            device=self._spec.virtual_device().model,
            device_bytes=self._spec.total_bytes,
            budget_bytes=self._budget,
            fits=reason is None,
            reason=reason,
            worker=self._name_worker(),
            settings={
                "dtype": str(model.dtype).removeprefix("torch."),
                "quantization": model.quantization,
                "gpu_memory_utilization": self._fraction,
                "max_model_len": model.max_model_len,
                "max_num_batched_tokens": scheduler.max_num_batched_tokens,
                "max_num_seqs": scheduler.max_num_seqs,
                "tensor_parallel_size": ranks,
            },
            ranks=[Rank(rank, *figures) for rank in range(ranks)],
            notes=[*notes, *_notes_on(self._spec, self._config, self._on_ascend, self._graphs)],
        )

    def _run(self, probes: ProbeRegistry) -> tuple[Profile, str | None]:
        """With the profile comes vLLM's reason, if it finds the KV cache too small."""
        from vllm.v1.engine.core import EngineCore

        self._enter(dataclasses.replace(self._spec, total_bytes=_OVERSIZED_BYTES))
        self._config.cache_config.gpu_memory_utilization = self._budget / _OVERSIZED_BYTES
        try:
            EngineCore(self._config, self._load, False)  # no statistics; its name varies
        except ValueError as error:
            profile = _profile_of(probes) if self._worker else None
            if not (profile and profile.sizing) or profile.phase("kv_cache"):
                raise
            return profile, str(error).partition(" Try increasing")[0]
        return _profile_of(probes), None

    def _load(self, config: Any) -> Any:
        from vllm.v1.executor import Executor

        executor = Executor.get_class(config)(config)
        self._worker = executor.driver_worker.worker
        if self._on_ascend:  # graphs come after the KV cache has been sized
            self._worker.compile_or_warm_up_model = _no_warm_up
        return executor

    def _device_too_small(self, profile: Profile, available: int) -> str | None:
        context = self._spec.preset.context_bytes if self._spec.preset else None
        free = self._spec.total_bytes - (context or 0)
        if self._budget > free:
            return (
                f"its budget is more than the {format_size(free)} that the driver leaves free; "
                "lower --gpu-memory-utilization"
            )
        load = profile.phase("load")
        if load and load.peak_bytes > free and available > 0:
            return f"loading takes {format_size(load.peak_bytes)} at its peak"
        return None

    def _tokens(self, profile: Profile, kv_bytes: int) -> int:
        if profile.phase("kv_cache"):
            cache = self._config.cache_config
            stated = getattr(cache, "kv_cache_size_tokens", None)
            return int(stated or cache.num_gpu_blocks * cache.block_size)
        layers = self._worker.get_kv_cache_spec().values()
        return int(kv_bytes / sum(layer.page_size_bytes / layer.block_size for layer in layers))

    def _name_worker(self) -> str:
        if self._on_ascend:
            version = importlib.metadata.version("vllm-ascend")
            return f"vllm-ascend {version}'s {type(self._worker).__name__}"
        runner = "V2" if getattr(self._worker, "use_v2_model_runner", True) else "V1"
        return f"vLLM {importlib.metadata.version('vllm')}'s GPU worker, {runner} model runner"


def _notes_on(spec: DeviceSpec, config: Any, on_ascend: bool, graphs: bool) -> Iterator[str]:
    """What a reader must know to trust the estimate."""
    preset, ranks = spec.preset, config.parallel_config.tensor_parallel_size
    ascend = preset is not None and preset.vendor == "ascend"
    if ranks > 1:
        yield "Only rank 0 was run: the others hold the same shapes."
    if ascend and not on_ascend:
        yield (
            "vllm-ascend is not installed, so vLLM's GPU worker stood in for it, with its block "
            "size, its rotary tables and a profile run that stops at the logits."
        )
        if spec.preset_name == "310p3":
            yield "vllm-ascend's 310P worker gives the KV cache only half of what is left."
        if config.model_config.quantization or config.model_config.is_moe:
            yield "Experts and quantised layers allocate as on CUDA; vllm-ascend's kernels differ."
    if getattr(config.quant_config, "layers_were_assumed", False):
        yield (
            "There is no checkpoint to say which layers are quantised, so every linear layer of "
            "the language model is taken to be."
        )
    if preset is None or preset.outside_torch_bytes is None:
        yield "Memory outside torch is not known for this device, and is left out."
    elif ranks > 1 and preset.collective_bytes is None:
        yield "Communication buffers are not known for this device, and are left out."
    if graphs and ascend:
        yield "Graph memory is left out. vllm-ascend takes it from outside the budget."
    elif graphs:
        yield (
            "Graph memory is left out. vLLM takes its estimate of it from the KV cache, unless "
            "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS=0; --enforce-eager captures no graphs."
        )
