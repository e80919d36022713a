"""What sparse-attention models need in a dry run, where vllm-ascend's code has these parts."""

import inspect
import sys
from typing import Any

from pytest_memprofile._patching import Function, replacing, wrapping

_SPARSE, _LINEAR = "vllm_ascend.attention.sfa_v1", "vllm_ascend.ops.linear"


def install() -> None:
    for patch in (_no_cann_version, _no_tiling, _group_output_weights):
        patch.apply_on_import()


@wrapping(_SPARSE, "AscendSFAImpl.__init__", optional=True)
def _no_cann_version(initialise: Function, *args: Any, **kwargs: Any) -> Any:
    """It cannot parse torch_npu's "not known", and takes None for the oldest that it supports."""
    if "cann_version" not in inspect.getsource(initialise):
        return initialise(*args, **kwargs)
    with replacing("torch.version", "cann", None).applied():
        return initialise(*args, **kwargs)


@wrapping(_SPARSE, "AscendSFAImpl.process_weights_after_loading", optional=True)
def _no_tiling(process: Function, *args: Any, **kwargs: Any) -> None:
    """These two ask CANN's compiler how to tile, and write into tensors that they are given."""
    import torch

    if "batch_matmul_transpose" in inspect.getsource(sys.modules[_SPARSE]):
        for name in ("batch_matmul_transpose", "mla_preprocess"):
            setattr(torch.ops._C_ascend, name, lambda *_, **__: None)
    process(*args, **kwargs)


@wrapping(_LINEAR, "AscendUnquantizedLinearMethod.process_weights_after_loading", optional=True)
def _group_output_weights(process: Function, method: Any, layer: Any) -> None:
    """DeepSeek-V4 gives this weight its shape as it is read, and a dry run reads none."""
    is_ungrouped = hasattr(layer, "o_lora_rank") and layer.weight.ndim == 2
    if is_ungrouped and "n_local_groups" not in inspect.getsource(process):  # else it does this
        layer.weight.data = layer.weight.data.view(layer.n_local_groups, -1, layer.o_lora_rank)
    process(method, layer)
