"""Mixture-of-experts layers, with the workspace of vLLM's Triton and Marlin kernels."""

import functools
from typing import Any

import torch
from torch.nn import functional
from vllm.v1.worker.workspace import current_workspace_manager

from pytest_memprofile._devices.spec import is_dry_run
from pytest_memprofile._engines.vllm.generic.kernels.fused import Kernel, fuse
from pytest_memprofile._meters.native import library as native
from pytest_memprofile._patching import replacing

_GATES: dict[str, Kernel] = {"silu": functional.silu, "gelu": functional.gelu}


def install() -> None:
    for patch in _PATCHES:
        patch.apply()


def _route(
    score: Any,
    weights: torch.Tensor,
    experts: torch.Tensor,
    _: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool = False,
    e_score_correction_bias: torch.Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    **__: Any,
) -> None:
    with native.scope(on_host=True), torch.no_grad():
        scores = score(logits.float())
        ranked = scores if e_score_correction_bias is None else scores + e_score_correction_bias
        chosen = ranked.topk(experts.shape[1]).indices
        shares = scores.gather(1, chosen)
        total = shares.sum(1, keepdim=True) if renormalize else 1
        weights.copy_(shares / total * routed_scaling_factor)
        experts.copy_(chosen)


def _forward(
    layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any
) -> Any:
    rows, hidden = topk_ids.numel(), x.shape[-1]
    inner = layer.moe_config.intermediate_size_per_partition
    projected = 2 * inner if layer.moe_config.is_act_and_mul else inner
    current_workspace_manager().get_simultaneous(
        ((rows, max(inner, hidden)), x.dtype), ((rows, max(projected, hidden)), x.dtype)
    )
    if is_dry_run():
        return fuse(torch.zeros_like)(x)
    return fuse(_compute)(layer, x, topk_weights, topk_ids)


def _compute(layer: Any, x: torch.Tensor, shares: torch.Tensor, chosen: torch.Tensor) -> Any:
    gate = _GATES.get(layer.activation.value)
    if gate is None or layer.moe_config.has_bias or layer.apply_router_weight_on_input:
        raise NotImplementedError(
            "the virtual device computes only gated SiLU and GELU experts without bias, weighted "
            "on their output; use --memprofile-dry-run or a real device for this model"
        )
    if layer.expert_map is not None:  # other ranks' experts become -1
        chosen = layer.expert_map[chosen.long()]
    output = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen[chosen >= 0].unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        gated, up = functional.linear(x[tokens], layer.w13_weight[expert]).chunk(2, dim=-1)
        down = functional.linear(gate(gated) * up, layer.w2_weight[expert])
        output.index_add_(0, tokens, down * shares[tokens, places, None])
    return output.to(x.dtype)


_MOE = "vllm.model_executor.layers.fused_moe"
_EXPERTS, _METHOD = f"{_MOE}.routed_experts", f"{_MOE}.fused_moe_method_base"
_softmax = functools.partial(torch.softmax, dim=-1)
_PATCHES = (
    replacing("vllm._custom_ops", "topk_softmax", functools.partial(_route, _softmax)),
    replacing("vllm._custom_ops", "topk_sigmoid", functools.partial(_route, torch.sigmoid)),
    replacing(_EXPERTS, "RoutedExperts.forward_modular", _forward),
    # vLLM would ask a kernel for these, or build one.
    replacing(_EXPERTS, "RoutedExperts._ensure_moe_quant_config_init", lambda _: None),
    replacing(_METHOD, "FusedMoEMethodBase.is_monolithic", False),
    replacing(_METHOD, "FusedMoEMethodBase.supports_internal_mk", True),
)
