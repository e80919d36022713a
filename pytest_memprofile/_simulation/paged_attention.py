"""Attention over a paged KV cache, in plain torch."""

import torch
from torch.nn.functional import scaled_dot_product_attention


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    scale: float,
    causal: bool = True,
    window: int | None = None,
) -> torch.Tensor:
    """One sequence, laid out [tokens, heads, size]. The queries are its last tokens."""
    distance = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    visible = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
    if window is not None:
        visible &= distance.abs() < window
    by_head = [tensor.transpose(0, 1)[None] for tensor in (query, key, value)]
    attended = scaled_dot_product_attention(
        by_head[0], by_head[1], by_head[2], visible, scale=scale, enable_gqa=True
    )
    return attended[0].transpose(0, 1)


def read_pages(cache: torch.Tensor, pages: torch.Tensor, length: int) -> torch.Tensor:
    """The first `length` tokens of a sequence, from a cache laid out [pages, page size, ...]."""
    used = pages[: -(-length // cache.shape[1])]
    return cache[used.long()].flatten(0, 1)[:length]


def write_slots(cache: torch.Tensor, slots: torch.Tensor, tokens: torch.Tensor) -> None:
    real = slots >= 0  # padding has slot -1
    slots, page_size = slots[real].long(), cache.shape[1]
    cache[slots // page_size, slots % page_size] = tokens[: len(real)][real].to(cache.dtype)
