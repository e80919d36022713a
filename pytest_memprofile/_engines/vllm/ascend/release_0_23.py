"""What the sparse-attention models of vllm-ascend 0.23.0 need in a dry run."""

from typing import Any

from pytest_memprofile._patching import Function, replacing, wrapping

_RELEASE, _SPARSE = "==0.23.0", "vllm_ascend.attention.sfa_v1"


def install() -> None:
    for patch in (_no_cann_version, _no_tiling, _no_self_test, _group_output_weights):
        patch.apply_on_import()


@wrapping(_SPARSE, "AscendSFAImpl.__init__", _RELEASE)
def _no_cann_version(initialise: Function, *args: Any, **kwargs: Any) -> None:
    """It cannot parse torch_npu's "not known", and takes None for the oldest that it supports."""
    with replacing("torch.version", "cann", None).applied():
        initialise(*args, **kwargs)


@wrapping(_SPARSE, "AscendSFAImpl.process_weights_after_loading", _RELEASE)
def _no_tiling(process: Function, *args: Any, **kwargs: Any) -> None:
    """These two ask CANN's compiler how to tile, and write into tensors that they are given."""
    import torch

    for name in ("batch_matmul_transpose", "mla_preprocess"):
        setattr(torch.ops._C_ascend, name, lambda *_, **__: None)
    process(*args, **kwargs)


@wrapping(
    "vllm_ascend.ops.linear",
    "AscendUnquantizedLinearMethod.process_weights_after_loading",
    _RELEASE,
)
def _group_output_weights(process: Function, method: Any, layer: Any) -> None:
    """DeepSeek-V4 gives this weight its shape as it is read, and a dry run reads none."""
    if hasattr(layer, "o_lora_rank") and layer.weight.ndim == 2:
        layer.weight.data = layer.weight.data.view(layer.n_local_groups, -1, layer.o_lora_rank)
    process(method, layer)


# It compares two results, and a dry run computes neither.
_no_self_test = replacing(
    "vllm_ascend.ops.fused_moe.fused_moe_0_23_0",
    "AscendFusedMoE._validate_shared_expert_consistency",
    lambda _: None,
    _RELEASE,
)
