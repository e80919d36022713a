"""Norms, activations, rotary embeddings and encoder attention."""

from typing import Any

import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from pytest_memprofile._devices.spec import is_dry_run
from pytest_memprofile._engines.vllm.generic.kernels.fused import Kernel, fuse, recorded_inputs

_LAYERS = "vllm.model_executor.layers."


def fuse_layers(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, CustomOp):
            module._forward_method = _kernel(module) or module._forward_method


def _kernel(module: Any) -> Kernel | None:
    kind = type(module)
    families = {base.__module__.removeprefix(_LAYERS).partition(".")[0] for base in kind.__mro__}
    if isinstance(module, MMEncoderAttention):
        return fuse(_attention_shape if is_dry_run() else module.forward_native)
    if kind.forward_cuda is RMSNorm.forward_cuda:
        return fuse(module.forward_native, lambda x, residual=None: (x, residual))
    if kind.forward_cuda is RotaryEmbedding.forward_cuda:
        return fuse(module.forward_native, lambda positions, query, key=None: (query, key))
    if families & {"layernorm", "rotary_embedding"}:
        return fuse(module.forward_native)
    if "activation" in families:
        return _activation(module.forward_native)
    return None


def _activation(plain: Kernel) -> Kernel:
    """Under autograd it keeps what its derivative needs: gate, up and the activated gate."""
    fused = fuse(plain)

    def activation(*args: Any, **kwargs: Any) -> Any:
        return (plain if recorded_inputs(args, kwargs) else fused)(*args, **kwargs)

    return activation


def _attention_shape(query: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return torch.empty_like(query).zero_()
