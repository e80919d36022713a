"""Starts real vLLM on this machine's GPU for each case of a file, and writes down its figures.

    python -m benchmarks.truth.record CASES.json OUT.json [ID ...]

Run it in the folder that the cases' `config` is relative to, on an idle card. The weights are
vLLM's dummy ones. Nothing is patched: the figures are those that the worker logs. Each case has a
compile cache of its own, unless `cache_of` names an earlier case.
"""

import argparse
import functools
import importlib
import json
import os
import tempfile
import traceback
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.truth.cases import Case, flags_of
from pytest_memprofile._data.sizes import GiB
from pytest_memprofile._engines.vllm import releases, serve_command, weightless
from pytest_memprofile._engines.vllm.estimate import failures
from pytest_memprofile._engines.vllm.estimate.engine import ENGINE_MODULES
from pytest_memprofile._engines.vllm.estimate.trials import call_in_fork
from pytest_memprofile._simulation.models.folder import completed

_FIGURES = {
    "weights": "weights",
    "activation": "activation",
    "non_torch": "outside torch",
    "kv": "KV cache",
}


def start(case: Case) -> dict[str, Any]:
    import torch
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor import UniProcExecutor

    arguments = serve_command.parse([str(completed(Path(case["config"]))), *flags_of(case)])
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
    logged = releases.engine_figures(worker)
    if "consumed" in logged:  # from 0.27, two of the worker's figures are sums
        logged["outside torch"] = logged["consumed"] - logged["weights"]
        logged["activation"] -= releases.graph_estimate(worker) or 0
    sizes |= {key: logged[name] for key, name in _FIGURES.items() if name in logged}
    sizes["total"] = worker.init_snapshot.total_memory
    sizes["context"] = worker.init_snapshot.cuda_memory
    return {
        "vendor": "nvidia",
        "device": torch.cuda.get_device_name(),
        "engine_version": metadata.version("vllm"),
        "gpu_memory_utilization": releases.memory_fraction(config),
        **{f"{name}_gib": round(size / GiB, 4) for name, size in sizes.items()},
        "oom_at_startup": ran_out,
        "doubtful": False,
    }


def _start_with_cache(case: Case, caches: str) -> dict[str, Any]:
    cache = f"{caches}/{case.get('cache_of', case['id'])}"
    os.environ.update(case.get("env", {}), VLLM_CACHE_ROOT=cache, TORCHINDUCTOR_CACHE_DIR=cache)
    return start(case)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("ids", nargs="*", metavar="ID", help="only these cases")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each case")
    args = parser.parse_args()
    cases = [c for c in json.loads(args.cases.read_bytes()) if not args.ids or c["id"] in args.ids]
    for module in ENGINE_MODULES:
        importlib.import_module(module)
    weightless.inspect_models_here.apply()
    recorded = []
    with tempfile.TemporaryDirectory() as caches:
        for case in cases:
            run = functools.partial(_start_with_cache, case, caches)
            try:
                figures = call_in_fork(run, args.timeout)
            except ChildProcessError as error:
                print(f"{case['id']}: its process {error}", flush=True)
                continue
            print(f"{case['id']}: {figures}", flush=True)
            recorded.append(case | figures)
            args.out.write_text(json.dumps(recorded, indent=1) + "\n")
    return len(recorded) < len(cases)


if __name__ == "__main__":
    raise SystemExit(main())
