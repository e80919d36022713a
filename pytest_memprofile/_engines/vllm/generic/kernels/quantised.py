"""fp8, int8, AWQ and GPTQ weights, for a dry run.

vLLM's own methods create the weights. A device then repacks them at the same size, less the zero
points and group indices that the scheme does not use; only that loss is modelled.
"""

import functools
import importlib
from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.platforms import current_platform
from vllm.platforms.interface import PlatformEnum

from pytest_memprofile._engines.vllm.generic.kernels.fused import Kernel, fuse
from pytest_memprofile._patching import replacing, wrapping

_MOE = "vllm.model_executor.layers.fused_moe"
_KERNEL_TABLES = ("KERNELS", "FP8_KERNELS", "FP8_BLOCK_KERNELS", "INT8_KERNELS", "WFP8A16_KERNELS")
_EXPERT_BACKENDS = {  # for each scheme: vLLM's choices, and the one to try first
    "fp8": ("Fp8MoeBackend", "TRITON"),
    "int8": ("Int8MoeBackend", "TRITON"),
    "int_wna16": ("WNA16MoEBackend", "MARLIN"),
}
_FP8_CAPABILITY = (8, 9)  # older devices multiply fp8 weights by unquantised activations


class _LinearKernel:
    """Accepts every layer. `replace_linear_layers` does its multiplying."""

    def __init__(self, config: Any, *_: Any, **names: Any) -> None:
        self.config = config
        used = {"w_zp_param_name": "zero_points", "w_gidx_param_name": "has_g_idx"}
        self._unused = [
            names[key] for key in used if names.get(key) and not getattr(config, used[key], False)
        ]

    is_supported = can_implement = staticmethod(lambda *_: (True, None))
    get_min_capability = staticmethod(lambda: 0)
    input_quant_key = staticmethod(lambda: None)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        _drop(layer, self._unused)


class _Experts(TritonExperts):
    is_supported_config = staticmethod(lambda *_, **__: (True, None))


def install() -> None:
    for table in _KERNEL_TABLES:
        getattr(linear_kernels, f"_POSSIBLE_{table}")[PlatformEnum.OOT] = [_LinearKernel]
    for patch in _PATCHES:
        patch.apply()


def _backends_in_order(scheme: str, *_: Any, **__: Any) -> list[Any]:
    name, first = _EXPERT_BACKENDS[scheme]
    choices = getattr(importlib.import_module(f"{_MOE}.oracle.{scheme}"), name)
    return [choices[first], *choices]


@wrapping(f"{_MOE}.routed_experts", "RoutedExperts._get_quant_method")
def _without_repacking(choose: Kernel, *args: Any, **kwargs: Any) -> Any:
    method = choose(*args, **kwargs)
    if getattr(method, "uses_meta_device", False):  # it quantises while it loads
        method._setup_kernel = lambda layer, w13, w2, *_, **__: _keep(layer, w13, w2)
    else:
        method.process_weights_after_loading = functools.partial(_trim_experts, method)
    return method


def replace_linear_layers(model: torch.nn.Module) -> None:
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(layer, LinearBase) and not isinstance(method, UnquantizedLinearMethod):
            layer.quant_method.apply = _multiply


def _multiply(layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    stored = getattr(getattr(layer, "weight", None), "dtype", None)
    has_fp8 = current_platform.has_device_capability(_FP8_CAPABILITY)
    if stored == torch.int8 or (stored == current_platform.fp8_dtype() and has_fp8):
        _quantised_input = torch.empty_like(x, dtype=stored)
    width = sum(layer.output_partition_sizes)
    return fuse(lambda x, bias: x.new_zeros(*x.shape[:-1], width))(x, bias)


def _to_fp8(tensor: torch.Tensor, scale: torch.Tensor | None = None, **_: Any) -> Any:
    quantised = torch.empty_like(tensor, dtype=current_platform.fp8_dtype())
    return quantised, torch.ones(1, dtype=torch.float32) if scale is None else scale


def _keep(layer: Any, w13: torch.Tensor, w2: torch.Tensor) -> None:
    layer.w13_weight = torch.nn.Parameter(w13, requires_grad=False)
    layer.w2_weight = torch.nn.Parameter(w2, requires_grad=False)


def _trim_experts(method: Any, layer: torch.nn.Module) -> None:
    scheme = getattr(method, "quant_config", None)
    if getattr(scheme, "is_sym", False):
        _drop(layer, ("w13_qzeros", "w2_qzeros"))
    if not (getattr(scheme, "desc_act", False) or getattr(method, "actorder", None) == "group"):
        _drop(layer, [name for name, _ in layer.named_parameters() if "g_idx" in name])


def _drop(layer: torch.nn.Module, names: Iterable[str]) -> None:
    for name in names:
        if (parameter := getattr(layer, name, None)) is not None:
            parameter.data = parameter.new_empty(0)


_PATCHES = (
    _without_repacking,
    replacing("vllm._custom_ops", "scaled_fp8_quant", _to_fp8),
    *(
        replacing(f"{_MOE}.oracle.{scheme}", name, function)
        for scheme in _EXPERT_BACKENDS
        for name, function in (
            ("_get_priority_backends", functools.partial(_backends_in_order, scheme)),
            ("backend_to_kernel_cls", lambda *_: [_Experts]),
        )
    ),
)
