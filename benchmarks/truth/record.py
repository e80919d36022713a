"""Starts real vLLM on this machine's GPU for each case of a file, and writes down its figures.

    python -m benchmarks.truth.record CASES.json OUT.json [ID ...]

Run it in the folder that the cases' `config` is relative to, on an idle card. The weights are
vLLM's dummy ones. Nothing is patched: the figures are those that the worker logs. Each case has a
compile cache of its own, unless `cache_of` names an earlier case.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import tempfile
import traceback
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.truth.cases import Case, flags_of
from pytest_memprofile._data.sizes import GiB
from pytest_memprofile._engines.vllm import weightless
from pytest_memprofile._engines.vllm.estimate import command, failures
from pytest_memprofile._simulation.models.folder import completed

_IMPORTS = ("vllm.entrypoints.cli.serve", "vllm.v1.engine.core", "vllm.v1.worker.gpu_worker")


def start(case: Case) -> dict[str, Any]:
    import torch
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor import UniProcExecutor

    arguments = command.parse([str(completed(Path(case["config"]))), *flags_of(case)])
    engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
    config = engine_arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    weightless.load_no_weights(config)
    weightless.assume_quantised_layers(config)
    executor = UniProcExecutor(config)
    worker = executor.driver_worker.worker
    sizes, capture = {}, worker.model_runner.capture_model

    def capture_and_note() -> int:
        sizes["graph"] = capture()
        return sizes["graph"]

    worker.model_runner.capture_model = capture_and_note
    ran_out = False
    try:
        EngineCore(config, lambda _: executor, False)
    except Exception as error:
        if not (ran_out := failures.is_out_of_memory(error)):
            raise
        traceback.print_exc()
    sizes |= {
        "total": worker.init_snapshot.total_memory,
        "context": worker.init_snapshot.cuda_memory,
        "weights": worker.model_runner.model_memory_usage,
        "activation": worker.peak_activation_memory,
        "non_torch": worker.non_torch_memory,
        "kv": worker.available_kv_cache_memory_bytes,
    }
    return {
        "vendor": "nvidia",
        "device": torch.cuda.get_device_name(),
        "engine_version": metadata.version("vllm"),
        "gpu_memory_utilization": config.cache_config.gpu_memory_utilization,
        **{f"{name}_gib": round(size / GiB, 4) for name, size in sizes.items()},
        "oom_at_startup": ran_out,
        "doubtful": False,
    }


def _answer(case: Case, caches: str, parent: Connection) -> None:
    cache = f"{caches}/{case.get('cache_of', case['id'])}"
    os.environ.update(case.get("env", {}), VLLM_CACHE_ROOT=cache, TORCHINDUCTOR_CACHE_DIR=cache)
    parent.send(start(case))


def in_fork(case: Case, caches: str, seconds: float) -> dict[str, Any] | None:
    ours, theirs = multiprocessing.Pipe(duplex=False)
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=_answer, args=(case, caches, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(seconds) else None
    except EOFError:
        return None
    finally:
        process.kill()
        process.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("ids", nargs="*", metavar="ID", help="only these cases")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each case")
    args = parser.parse_args()
    cases = [c for c in json.loads(args.cases.read_bytes()) if not args.ids or c["id"] in args.ids]
    for module in _IMPORTS:
        importlib.import_module(module)
    weightless.inspect_models_here.apply()
    recorded = []
    with tempfile.TemporaryDirectory() as caches:
        for case in cases:
            figures = in_fork(case, caches, args.timeout)
            print(f"{case['id']}: {figures or 'did not start'}", flush=True)
            if figures:
                recorded.append(case | figures)
                args.out.write_text(json.dumps(recorded, indent=1) + "\n")
    return len(recorded) < len(cases)


if __name__ == "__main__":
    raise SystemExit(main())
