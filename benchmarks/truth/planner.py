"""llm-d-planner's answers, which are for NVIDIA's devices."""

import sys
from pathlib import Path
from unittest import mock

import torch
import transformers

from benchmarks.truth.cases import ROOT, Case, question_of
from pytest_memprofile._data.sizes import GiB

sys.path.append(str(ROOT / ".tools/planner"))  # `make truth` fills it


def planner_figures(case: Case) -> dict[str, float]:
    """In GiB for each device, by the names of the logged figures. Empty where it has none.

    It counts parameters from the checkpoint's headers on the hub. For a model that is not
    quantised, transformers' model has the same ones, so it is given those.
    """
    from planner import capacity_planner as planner

    flags = case.get("vllm_args", ())
    is_plain = not (case.get("quantization") or "--quantization" in flags)
    config = _config(Path(case["config"])) if case["vendor"] == "nvidia" and is_plain else None
    if config is None or planner.is_quantized(config):
        return {}
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    ranks = {"tp": case["tensor_parallel_size"], "pp": case.get("pipeline_parallel_size", 1)}
    device = question_of(case).device.total_bytes / GiB
    counts = {"BF16": model.num_parameters()}
    with mock.patch.object(planner, "model_params_by_dtype", return_value=counts):
        weights = planner.per_gpu_model_memory_required(case["model"], config, **ranks)
        cache = planner.allocatable_kv_cache_memory(
            case["model"], config, device, case["gpu_memory_utilization"], **ranks
        )
    return {
        "weights_gib": weights,
        "activation_gib": planner.estimate_vllm_activation_memory(config, ranks["tp"]),
        "kv_gib": cache / planner.gpus_required(**ranks),
    }


def _config(folder: Path) -> transformers.PretrainedConfig | None:
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError:  # it needs remote code
        return None
