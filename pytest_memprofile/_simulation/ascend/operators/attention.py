"""Attention and the KV cache.

Where vllm-ascend passes a mask it is the causal one, so masks are never read.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_memprofile._simulation.paged_attention import attend, read_pages, write_slots

_UNLIMITED = 2**31 - 1
_NO_MASK, _CAUSAL, _BAND = 0, 3, 4  # sparse modes
_V1_NAMES = {
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
}

Contexts = Iterable[tuple[Tensor, Tensor]]  # the keys and values of each sequence


def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Sequence[int] = (),
    actual_seq_lengths_kv: Sequence[int] = (),
    block_table: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = _UNLIMITED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = _NO_MASK,
    block_size: int = 0,
    inner_precise: int = 0,
    workspace: Tensor | None = None,
    out: object = None,
    **others: object,
) -> Tensor:
    _refuse_options(
        others,
        {
            f"input_layout={input_layout!r}": input_layout != "TND",
            f"sparse_mode={sparse_mode}": sparse_mode not in (_NO_MASK, _CAUSAL, _BAND),
            "a mask of its own": sparse_mode == _NO_MASK and atten_mask is not None,
            f"next_tokens={next_tokens}": sparse_mode == _BAND and next_tokens != 0,
        },
    )
    if block_table is None:
        contexts = _packed(key, value, actual_seq_lengths_kv)
    else:  # here the lengths are not cumulative
        contexts = _paged(key, value, block_table, actual_seq_lengths_kv, query.shape[-1])
    window = pre_tokens + 1 if sparse_mode == _BAND else None
    return _attend_each(query, actual_seq_lengths, contexts, scale, sparse_mode != _NO_MASK, window)


def npu_fused_infer_attention_score_v2(*tensors: Tensor, **options: Any) -> Tensor:
    renamed = {_V1_NAMES.get(name, name): value for name, value in options.items()}
    return npu_fused_infer_attention_score(*tensors, **renamed)


def _refuse_options(others: dict[str, object], used: dict[str, bool]) -> None:
    used = used | {name: option is not None for name, option in others.items()}
    if unsupported := [what for what, is_used in used.items() if is_used]:
        raise NotImplementedError(f"it has no plain form with {', '.join(unsupported)}")


def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    for cache, tokens in ((key_cache, key), (value_cache, value)):
        write_slots(_as_pages(cache, tokens.shape[-1]), slot_indices, tokens)


def npu_scatter_pa_kv_cache(*tensors: Tensor, cache_mode: str = "", **others: object) -> None:
    """Only these operators look inside a page, so every mode keeps the plain order."""
    _refuse_options(others, {})
    _npu_reshape_and_cache(*tensors)


def _npu_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
    *,
    workspace: Tensor | None = None,
) -> None:
    contexts = _paged(key_cache, value_cache, block_table, context_lens.tolist(), query.shape[-1])
    _attend_into(out, query, [1] * len(context_lens), contexts, scale_value, causal=True)


def _npu_paged_attention_splitfuse_v2(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    *,
    mask_type: int = 5,
    out: Tensor,
) -> None:
    contexts = _paged(key_cache, value_cache, block_table, context_lens.tolist(), query.shape[-1])
    _attend_into(out, query, seq_len.tolist(), contexts, scale_value, causal=True)


def _npu_flash_attention_v3(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    *,
    mask_type: int = 3,
    out: Tensor,
) -> None:
    lengths = seq_len.tolist()
    contexts = _packed(key, value, itertools.accumulate(lengths))
    _attend_into(out, query, lengths, contexts, scale_value, causal=True)


def _npu_flash_attention_unpad_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    *,
    kernel_type: int = 0,
    out: Tensor,
) -> None:
    lengths = seq_len.tolist()
    contexts = _packed(key, value, itertools.accumulate(lengths))
    _attend_into(out, query, lengths, contexts, scale_value, causal=False)


def _chip_name() -> str:
    return str(torch.get_device_module("npu").get_device_name())


def _as_pages(cache: Tensor, head_size: int) -> Tensor:
    """View a cache as [pages, page size, heads, size].

    The 310P declares [pages, heads * size / 16, page size, 16]. Only these operators look inside
    a page, so they need not keep to that order.
    """
    page_size = cache.shape[2 if "310P" in _chip_name() else 1]
    return cache.view(len(cache), page_size, -1, head_size)


def _spans(ends: Iterable[int]) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *ends]))


def _packed(key: Tensor, value: Tensor, ends: Iterable[int]) -> Contexts:
    return ((key[span], value[span]) for span in _spans(ends))


def _paged(
    key: Tensor, value: Tensor, table: Tensor, lengths: Sequence[int], head_size: int
) -> Contexts:
    keys, values = _as_pages(key, head_size), _as_pages(value, head_size)
    for pages, length in zip(table, lengths, strict=False):
        yield read_pages(keys, pages, length), read_pages(values, pages, length)


def _attend_each(
    query: Tensor,
    ends: Iterable[int],
    contexts: Contexts,
    scale: float,
    causal: bool,
    window: int | None = None,
) -> Tensor:
    attended = torch.zeros_like(query)
    for span, (keys, values) in zip(_spans(ends), contexts, strict=False):
        if len(keys) and span.start < span.stop:  # the others are padding
            attended[span] = attend(
                query[span], keys, values, scale=scale, causal=causal, window=window
            )
    return attended


def _attend_into(
    out: Tensor, query: Tensor, lengths: list[int], contexts: Contexts, scale: float, causal: bool
) -> None:
    ends = itertools.accumulate(lengths)
    out.copy_(_attend_each(query, ends, contexts, scale, causal).reshape(out.shape))
