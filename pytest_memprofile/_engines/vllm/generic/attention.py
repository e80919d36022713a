"""The virtual platform's attention backend."""

from typing import Any

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

from pytest_memprofile._devices.spec import is_dry_run
from pytest_memprofile._engines.vllm.generic.versions import keys_and_values
from pytest_memprofile._meters.native import library as native
from pytest_memprofile._simulation.paged_attention import attend, read_pages, write_slots


class MetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in vLLM
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Any:
        return common_attn_metadata


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype
        self._dry_run = is_dry_run()
        self._window = sliding_window
        self._has_cache = attn_type == AttentionType.DECODER
        self._writes_cache = kv_sharing_target_layer_name is None
        features = {
            "ALiBi": alibi_slopes,
            "a soft cap": logits_soft_cap,
            "sinks": extras.get("sinks") is not None,
            "cross-attention": attn_type == AttentionType.ENCODER_DECODER,
            "a quantised KV cache": kv_cache_dtype.startswith("fp8"),
        }
        self._not_computed = [name for name, used in features.items() if used]

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        if attn_metadata is None or self._dry_run:  # the profile run has no metadata
            return output.zero_()
        if self._not_computed:
            raise NotImplementedError(
                f"the virtual device does not compute attention with {self._not_computed[0]}; "
                "use --memprofile-dry-run or a real device for this model's requests"
            )
        # A device's fused kernel needs no room for the scores, so these temporaries are the host's.
        with native.scope(on_host=True):
            self._compute(query, key, value, kv_cache, attn_metadata, output)
        return output

    def _compute(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        batch: Any,
        output: torch.Tensor,
    ) -> None:
        halves = keys_and_values(kv_cache) if self._has_cache else ()
        if self._has_cache and self._writes_cache:
            slots = batch.slot_mapping[: batch.num_actual_tokens]
            write_slots(halves[0], slots, key)
            write_slots(halves[1], slots, value)
        starts = batch.query_start_loc.tolist()
        for request, length in enumerate(batch.seq_lens.tolist()):
            rows = slice(starts[request], starts[request + 1])
            if self._has_cache:
                pages = batch.block_table_tensor[request]
                keys, values = (read_pages(half, pages, length) for half in halves)
            else:
                keys, values = key[rows], value[rows]
            output[rows] = attend(
                query[rows],
                keys,
                values,
                scale=self.scale,
                causal=self._has_cache,
                window=self._window,
            )


class VirtualAttentionBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, **_: Any
    ) -> tuple[int, ...]:
        return num_blocks, 2, block_size, num_kv_heads, head_size
