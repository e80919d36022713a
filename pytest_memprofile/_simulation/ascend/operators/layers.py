"""Norms, activations, sampling and casts."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    wide = input.float()
    scale = (wide.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return wide * scale * gamma, scale


def npu_gemma_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    return npu_rms_norm(input, 1 + gamma.float(), epsilon)


def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, ...]:
    return npu_add_rms_norm_bias(x1, x2, gamma, None, epsilon)


def npu_add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, ...]:
    total = x1 + x2
    normed, scale = npu_rms_norm(total, gamma, epsilon)
    return normed if beta is None else normed + beta, scale, total


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    gate, up = input.chunk(2, dim)
    return silu(gate.float()) * up


def npu_fast_gelu(input: Tensor) -> Tensor:
    return input * torch.sigmoid(1.702 * input.float())


def npu_gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    return gelu(input, approximate=approximate)


def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    rising, order = logits.float().sort(stable=True)
    if k is not None:
        kth = rising.gather(-1, rising.shape[-1] - k.long()[:, None])
        rising.masked_fill_(rising < kth, -torch.inf)
    if p is not None:
        unlikely = rising.softmax(-1).cumsum(-1) <= 1 - p[:, None]
        unlikely[:, -1] = False
        rising.masked_fill_(unlikely, -torch.inf)
    return rising.scatter(-1, order, rising)


npu_apply_top_k_top_p = npu_top_k_top_p  # vllm-ascend's own


def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, C: Tensor) -> None:
    C.add_(x.float().T @ weight.float())


def npu_scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    real = (indices >= 0).all(-1)  # padding has index -1
    return input.index_put_(indices[real].long().unbind(-1), updates[real])


def npu_format_cast(input: Tensor, *_: object, **__: object) -> Tensor:
    """Only these operators read the storage, so it keeps the plain order in any format."""
    return input


# The copy into the result converts the dtype.
_npu_format_cast = npu_dtype_cast = _npu_dtype_cast = npu_format_cast


def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0, **_: Tensor) -> Tensor:
    """The CPU's own kernel takes no integers, and experts' ids are counted with this."""
    return torch.histc(x.double(), bins, min, max)
