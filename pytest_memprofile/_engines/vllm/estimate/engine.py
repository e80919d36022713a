"""Starts vLLM's engine core in a dry run. It takes the process over, so call it once in each."""

import dataclasses
import importlib.metadata
import importlib.util
import math
import os
import tempfile
from pathlib import Path
from typing import Any

from pytest_memprofile._data.sizes import TiB, format_size
from pytest_memprofile._devices.spec import DeviceSpec
from pytest_memprofile._engines.vllm.estimate.data import Estimate, Question, Rank
from pytest_memprofile._engines.vllm.estimate.folder import complete
from pytest_memprofile._engines.vllm.estimate.notes import notes_on
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters.native import library as native

# The engine gets its true budget on a device this large, so that a model that does not fit is
# still measured, and the answer says by how much it misses.
_ROOMY_BYTES = 64 * TiB


def estimate(question: Question) -> Estimate:
    with tempfile.TemporaryDirectory(prefix="memprofile-") as scratch:
        model, notes = complete(question.model, Path(scratch))
        if importlib.util.find_spec("vllm") is None:
            raise MemprofileError("an estimate runs vLLM; install pytest-memprofile[vllm]")
        spec = dataclasses.replace(question.device, dry_run=True, ledger=f"{scratch}/ledger")
        os.environ.update(spec.environment())
        try:
            return _StartUp(question, model, spec).estimate(notes)
        except MemprofileError:
            raise
        except Exception as error:
            raise MemprofileError(
                f"vLLM could not start {question.model}: {_describe(error)}\n"
                "Check the model and the flags; --verbose shows vLLM's log and the traceback."
            ) from error


def _describe(error: Exception) -> str:
    if callable(details := getattr(error, "errors", None)):  # pydantic's, which quotes every input
        return "; ".join(" ".join([*map(str, item["loc"]), item["msg"]]) for item in details())
    return f"{type(error).__name__}: {error}"


class _StartUp:
    def __init__(self, question: Question, model: str, spec: DeviceSpec) -> None:
        from vllm.engine.arg_utils import EngineArgs
        from vllm.model_executor.models import registry
        from vllm.platforms import current_platform
        from vllm.usage.usage_lib import UsageContext

        # Saves a second import of vLLM, in the child that would inspect the model's class.
        registry._run_in_subprocess = lambda inspect: inspect()
        self._question, self._spec = question, spec
        self._on_ascend = current_platform.device_name == "npu"
        arguments = {"model": model, **question.engine_args}
        self._graphs = not arguments.get("enforce_eager")
        if self._on_ascend:
            arguments["enforce_eager"] = True
        usage = UsageContext.LLM_CLASS if question.offline else UsageContext.OPENAI_API_SERVER
        self._config = EngineArgs(**arguments).create_engine_config(usage)
        cache = self._config.cache_config
        self._fraction = getattr(cache, "resolved_gpu_memory_utilization", None)
        self._fraction = self._fraction or cache.gpu_memory_utilization
        self._budget = math.ceil(spec.total_bytes * self._fraction)
        self._worker: Any = None
        self._load_peak = self._activation = 0
        self._available: int | None = None
        self._sized = False

    def estimate(self, notes: list[str]) -> Estimate:
        shortfall = self._run()
        reason = self._device_too_small() or shortfall
        model, scheduler = self._config.model_config, self._config.scheduler_config
        ranks = self._config.parallel_config.tensor_parallel_size
        preset = self._spec.preset
        kv_bytes = max(self._available or 0, 0)
        figures = (
            int(self._worker.model_runner.model_memory_usage),
            self._activation,
            preset.outside_torch(ranks) if preset else 0,
            kv_bytes,
            self._tokens(kv_bytes),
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
            notes=[*notes, *notes_on(self._spec, self._config, self._on_ascend, self._graphs)],
        )

    def _run(self) -> str | None:
        """Returns why the KV cache is too small, if it is."""
        from vllm.v1.engine.core import EngineCore

        roomy = dataclasses.replace(self._spec, total_bytes=_ROOMY_BYTES)
        os.environ.update(roomy.environment())
        self._config.cache_config.gpu_memory_utilization = self._budget / _ROOMY_BYTES
        try:
            EngineCore(self._config, self._load, False)  # no statistics; its name varies
        except ValueError as error:
            if self._available is None or self._sized:
                raise
            if self._available <= 0:
                missing = format_size(-self._available)
                return f"it needs {missing} more than its budget before any KV cache"
            return str(error).partition(" Try increasing")[0]
        return None

    def _load(self, config: Any) -> Any:
        from vllm.v1.executor import Executor

        executor = Executor.get_class(config)(config)
        self._worker = executor.driver_worker.worker
        counters = native.process_counters()
        self._load_peak = counters.highest[0]
        weights = sum(tensor.nbytes for tensor in self._worker.get_model().parameters())
        if counters.live[0] < weights // 2:  # half, since a weight may be tied to another
            raise MemprofileError(
                "this vLLM put the weights where the meter cannot see them; "
                "docs/support.md lists the releases that work"
            )
        profile, allocate = executor.determine_available_memory, executor.initialize_from_config

        def measured_profile() -> Any:
            before = counters.live[0]
            available = profile()  # resets the peak as it begins
            self._activation, self._available = counters.peak[0] - before, int(available[0])
            return available

        def noted_allocate(*args: Any) -> Any:
            self._sized = True
            return allocate(*args)

        executor.determine_available_memory = measured_profile
        executor.initialize_from_config = noted_allocate
        return executor

    def _device_too_small(self) -> str | None:
        context = self._spec.preset.context_bytes if self._spec.preset else None
        free = self._spec.total_bytes - (context or 0)
        if self._budget > free:
            return (
                f"its budget is more than the {format_size(free)} that the driver leaves free; "
                "lower --gpu-memory-utilization"
            )
        if self._load_peak > free and (self._available or 0) > 0:
            return f"loading takes {format_size(self._load_peak)} at its peak"
        return None

    def _tokens(self, kv_bytes: int) -> int:
        cache = self._config.cache_config
        if self._sized:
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
