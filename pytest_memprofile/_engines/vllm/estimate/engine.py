"""Starts vLLM's engine core in a dry run. It takes the process over, so call it once in each."""

import dataclasses
import importlib.metadata
import importlib.util
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_memprofile._data.sizes import TiB, format_size
from pytest_memprofile._devices.detect import with_driver
from pytest_memprofile._devices.spec import DeviceSpec, active_spec
from pytest_memprofile._engines.vllm import one_rank
from pytest_memprofile._engines.vllm.estimate.data import Estimate, Question, Rank
from pytest_memprofile._engines.vllm.estimate.notes import notes_on
from pytest_memprofile._engines.vllm.releases import memory_fraction
from pytest_memprofile._engines.vllm.weightless import inspect_models_here
from pytest_memprofile._engines.vllm.weights import require_weights
from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._meters import open_meter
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
        try:
            return _StartUp(question, model, spec, enter).estimate(notes)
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
        self._load_peak = self._activation = self._outside_torch = 0
        self._available: int | None = None
        self._sized = False

    def estimate(self, notes: list[str]) -> Estimate:
        shortfall = self._run()
        reason = self._device_too_small() or shortfall
        model, scheduler = self._config.model_config, self._config.scheduler_config
        ranks = self._config.parallel_config.tensor_parallel_size
        kv_bytes = max(self._available or 0, 0)
        figures = (
            int(self._worker.model_runner.model_memory_usage),
            self._activation,
            self._outside_torch,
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

        self._enter(dataclasses.replace(self._spec, total_bytes=_OVERSIZED_BYTES))
        self._config.cache_config.gpu_memory_utilization = self._budget / _OVERSIZED_BYTES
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

        meter = open_meter(active_spec())
        account = meter.open_account()
        account.enter()  # for the rest of the process
        executor = Executor.get_class(config)(config)
        self._worker = executor.driver_worker.worker
        account.bind(owns_process=True)
        self._load_peak = account.take_peak()
        require_weights(
            self._worker.get_model(), meter.tensor_device_type, account.usage().requested
        )
        profile, allocate = executor.determine_available_memory, executor.initialize_from_config

        def measured_profile() -> Any:
            before = account.usage().requested
            available = profile()
            self._activation, self._available = account.take_peak() - before, int(available[0])
            on_npu = getattr(self._worker, "non_torch_memory", None) if self._on_ascend else None
            self._outside_torch = int(on_npu or account.usage().outside_torch)
            return available

        def noted_allocate(*args: Any) -> Any:
            self._sized = True
            return allocate(*args)

        executor.determine_available_memory = measured_profile
        executor.initialize_from_config = noted_allocate
        if self._on_ascend:  # graphs come after the KV cache has been sized
            self._worker.compile_or_warm_up_model = _no_warm_up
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
