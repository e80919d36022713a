"""What torch's `scaled_dot_product_attention` becomes on an NPU."""

import torch
from torch import Tensor

_CAUSAL_FROM_TOP_LEFT = 2  # a sparse mode, whose mask is a fixed pattern and not the real one


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = 0,
    next_tockens: int = 0,
    inner_precise: int = 0,
    prefix: object = None,
    actual_seq_qlen: object = None,
    actual_seq_kvlen: object = None,
    sparse_mode: int = 0,
    *unread: object,
    **others: object,
) -> Tensor:
    causal = sparse_mode == _CAUSAL_FROM_TOP_LEFT
    if input_layout != "BNSD" or pse is not None or keep_prob != 1 or (sparse_mode and not causal):
        raise TypeError("it has a plain form only for BNSD, with no bias, dropout or window")
    attended = None if causal or atten_mask is None else ~atten_mask.bool()
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attended, is_causal=causal, scale=scale, enable_gqa=True
    )


npu_fusion_attention_v3 = npu_fusion_attention
